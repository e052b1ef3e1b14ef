import gc
import os
import tempfile

import pytest

# Before JAX starts: four simulated devices, and no cloud look-ups.
os.environ |= {
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "4",
    "TPU_SKIP_MDS_QUERY": "1",
    "NO_GCE_CHECK": "true",
}
gc.set_threshold(50_000)  # As on the command line: tracing makes many objects, and little garbage.
os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
if "PYTEST_XDIST_WORKER" not in os.environ:
    _caches = tempfile.TemporaryDirectory(prefix="meshloop-tests-")
    os.environ["XDG_CACHE_HOME"] = _caches.name


def pytest_configure(config):
    if config.option.markexpr == "gpu":  # The tests' processes share it.
        os.environ |= {"JAX_PLATFORMS": "cuda,cpu", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def data_dir():
    """Public data sets, for the checks against published figures."""
    if "MESHLOOP_DATA_DIR" not in os.environ:
        pytest.skip("MESHLOOP_DATA_DIR is not set")
    return os.environ["MESHLOOP_DATA_DIR"]
