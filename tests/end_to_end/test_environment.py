"""The scripts choose the project's Python, whatever the machine's default is."""

import os
import pathlib
import shutil
import subprocess
import sys

import pytest
from support import ROOT

VERSION = (ROOT / ".python-version").read_text().strip()


@pytest.fixture
def set_up(tmp_path):
    """Runs the scripts' set-up on a machine whose only Pythons are those in `bin`."""
    venv = tmp_path / "venv"
    os.mkdir("bin")
    for tool in ("dirname", "cmp", "cp"):
        os.symlink(shutil.which(tool), f"bin/{tool}")
    pathlib.Path("bin/python3").write_text("#!/bin/sh\nexit 1\n")  # It fails the version check.
    os.chmod("bin/python3", 0o755)
    environment = {"PATH": f"{tmp_path}/bin", "HOME": str(tmp_path), "MESHLOOP_VENV": str(venv)}
    script = f'source "{ROOT}/scripts/environment.sh"; cmp() {{ :; }}; set_up ""'
    return lambda: subprocess.run(
        [shutil.which("bash"), "-euc", script], env=environment, capture_output=True, text=True
    )


def test_without_that_python_one_line_says_how_to_get_it(set_up):
    result = set_up()
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert f"uv python install {VERSION}" in line
    assert not os.path.exists("venv")


def test_an_environment_of_another_version_is_replaced(set_up):
    os.symlink(os.path.realpath(sys.executable), f"bin/python{VERSION}")
    os.makedirs("venv/bin")
    shutil.copy("bin/python3", "venv/bin/python")
    pathlib.Path("venv/pyvenv.cfg").touch()
    pathlib.Path("venv/installed").touch()
    assert set_up().returncode == 0
    assert VERSION in subprocess.check_output(["venv/bin/python", "--version"], text=True)
    assert not os.path.exists("venv/installed")
