"""The installed package, used from a project that has a `configs` and a `main.py` of its own."""

import os
import pathlib
import shutil
import subprocess
import sys
import sysconfig

import pytest
from support import ROOT, steps

pytestmark = pytest.mark.extended

EXPERIMENT = """
import meshloop
from meshloop.configs import lm

@meshloop.register
class Mine(lm.Quickstart):
    num_layers: int = 1
    num_train_steps: int = 2
"""


def call(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_meshloop_trains_the_users_experiment(way, tmp_path):
    source, environment = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    )
    if way == "wheel":
        call(sys.executable, "-m", "build", "--wheel", "--outdir=dist", source)
        [package] = pathlib.Path("dist").glob("*.whl")
    else:
        call("git", "init", "-q", source)
        call("git", "add", ".", cwd=source)
        call(
            "git",
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.com",
            "commit",
            "-qmtest",
            cwd=source,
        )
        package = f"git+file://{source}"
    call(sys.executable, "-m", "venv", environment)
    call(environment / "bin/pip", "install", "-q", "--no-deps", package)
    [site] = environment.glob("lib/*/site-packages")
    assert {path.name for path in site.iterdir()} & {
        "meshloop",
        "configs",
        "trainer",
        "registry",
    } == {"meshloop"}
    # The dependencies are borrowed from the environment that runs the tests.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    os.makedirs("project/configs")
    os.chdir("project")
    pathlib.Path("configs/__init__.py").touch()
    pathlib.Path("configs/mine.py").write_text(EXPERIMENT)
    pathlib.Path("main.py").write_text(
        "import configs.mine, meshloop\nmeshloop.train_and_evaluate('Mine', 'by_api')"
    )
    call(
        environment / "bin/meshloop",
        "--module=configs.mine",
        "--model=Mine",
        "--job_log_dir=by_name",
    )
    call(
        environment / "bin/python",
        "-m",
        "meshloop",
        "--module=configs/mine.py",
        "--model=Mine",
        "--job_log_dir=by_file",
    )
    call(environment / "bin/python", "main.py")
    assert steps("by_name") == steps("by_file") == steps("by_api") == [2]
