import pathlib

import fiddle as fdl
import pytest
from hub_support import write_model
from meshloop.configs import lm
from support import run

import meshloop
from meshloop import registry

HEADER = "import meshloop\nfrom meshloop.configs import lm\n"


def module(path, *names):
    path = pathlib.Path(path)
    path.parent.mkdir(exist_ok=True)
    body = "".join(
        f"@meshloop.register\nclass {name}(lm.Quickstart):\n    seed = 1\n" for name in names
    )
    path.write_text(HEADER + body)
    return str(path)


def test_any_dotted_suffix_resolves():
    for name in ("CharGPT", "lm.CharGPT", "meshloop.configs.lm.CharGPT"):
        assert meshloop.get_model(name) is lm.CharGPT
    with pytest.raises(meshloop.UserError, match=r"Did you mean 'lm\.CharGPT'"):
        meshloop.get_model("CharGTP")


def test_an_ambiguous_suffix_lists_the_candidates():
    registry.load_module(module("first.py", "Twin"))
    registry.load_module(module("second.py", "Twin"))
    with pytest.raises(meshloop.UserError, match=r"first\.Twin or second\.Twin"):
        meshloop.get_model("Twin")
    assert meshloop.get_model("second.Twin").seed == 1


def test_a_duplicate_names_both_sources():
    with pytest.raises(meshloop.UserError, match=r"twice\.py:3 and at .*twice\.py:6"):
        registry.load_module(module("twice.py", "Same", "Same"))
    registry.load_module(module("a/same_name.py", "One"))
    with pytest.raises(meshloop.UserError, match=r"a/same_name\.py.*b/same_name\.py"):
        registry.load_module(module("b/same_name.py", "One"))


def test_a_module_that_fails_to_import_keeps_its_own_error():
    pathlib.Path("needy.py").write_text("import not_installed_anywhere")
    with pytest.raises(ModuleNotFoundError, match="not_installed_anywhere"):
        registry.load_module("needy")
    with pytest.raises(meshloop.UserError, match="no module 'absent'"):
        registry.load_module("absent")


def test_plugins_register_through_entry_points(monkeypatch):
    module("site/plugged.py", "FromPlugin")
    info = pathlib.Path("site/plugged-1.dist-info")
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugged\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[meshloop.experiments]\nplugged = plugged\n")
    monkeypatch.setenv("PYTHONPATH", str(info.parent.resolve()))
    listing = run("--mode=list")
    assert "plugged.FromPlugin" in listing
    assert "lm.Quickstart" in listing


@pytest.mark.parametrize("name", [n for n in registry.registered() if n.startswith(("lm.", "hf."))])
def test_built_in_configs_read_no_data_tokenizer_or_weights(name, monkeypatch):
    """A published model's blocks follow from its config.json, so that alone is read."""
    experiment = meshloop.get_model(name)()
    if name.startswith("hf."):
        experiment.pretrained = folder = write_model()
        for path in folder.glob("tokenizer*"):
            path.unlink()
        (folder / "model.safetensors").write_text("not weights")
    else:
        monkeypatch.setattr("builtins.open", None)
    configs = [experiment.task(), *experiment.datasets(), *experiment.decoder_datasets()]
    assert all(isinstance(config, fdl.Config) for config in configs)
