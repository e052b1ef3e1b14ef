import os

import pytest
from meshloop.configs import lm
from meshloop.trainer.core import hardware
from meshloop.trainer.core.runtime import cache_folder, make_runtime

import meshloop


@pytest.mark.parametrize(
    ("knob", "text", "value"),
    [
        ("num_train_steps", "1e3", 1000),
        ("learning_rate", "1", 1.0),
        ("optimizer", "sgd", "sgd"),
        ("optimizer", "'sgd'", "sgd"),
        ("mesh", "None", None),
        ("mesh", "{'data': -1, 'fsdp': 2}", {"data": -1, "fsdp": 2}),
        ("mesh", "{data: -1}", {"data": -1}),
        ("stop", "123", "123"),
        ("stop", r"['\n', 'x']", ["\n", "x"]),
        ("qk_norm", "false", False),
        ("train_files", "[/a.txt, /b/*.txt]", ["/a.txt", "/b/*.txt"]),
        ("train_files", "gs://bucket/a.txt", "gs://bucket/a.txt"),
        ("train_files", "{/a.txt: 3, /b.txt: 1}", {"/a.txt": 3.0, "/b.txt": 1.0}),
    ],
)
def test_text_is_read_as_the_knobs_type(knob, text, value):
    experiment = lm.Quickstart()
    experiment.set_from_text(knob, text)
    assert getattr(experiment, knob) == value
    assert experiment.overridden() == {knob}


@pytest.mark.parametrize(
    ("knob", "text"),
    [
        ("batch_size", "many"),
        ("batch_size", "2.5"),
        ("batch_size", "0"),
        ("batch_size", "True"),
        ("seq_len", "-1"),
        ("dropout", "1"),
        ("learning_rate", "1e999"),
        ("optimizer", "adam"),
        ("mesh", "[2, 2]"),
        ("qk_norm", "1"),
        ("mesh", "[" * 5000),
    ],
)
def test_a_wrong_value_names_the_knob(knob, text):
    with pytest.raises(meshloop.UserError, match=knob):
        lm.Quickstart().set_from_text(knob, text)


def test_paths_become_absolute():
    assert lm.CharGPT(train_files="a b.txt").train_files == os.path.abspath("a b.txt")


def test_a_misspelt_knob_in_a_subclass_is_refused():
    with pytest.raises(meshloop.UserError, match=r"'num_layer'. Did you mean 'num_layers'"):

        @meshloop.register
        class Misspelt(lm.Quickstart):
            num_layer: int = 6

    class Unread(lm.Quickstart):
        lr = 0.1

    with pytest.raises(meshloop.UserError, match="No method reads it"):
        Unread()


def test_a_subclass_may_add_knobs_that_it_reads_and_keeps_inherited_bounds():
    class Extended(lm.Quickstart):
        num_layers: int = 6
        num_layers_2: int = 1

        def task(self):
            return [self.num_layers_2 for _ in range(1)]

    assert Extended(num_layers_2=5).task() == [5]
    with pytest.raises(meshloop.UserError, match=">= 1"):
        Extended(num_layers=0)


def test_runtime_settings_are_checked():
    assert make_runtime({"follow_timeout_seconds": "5"}).follow_timeout_seconds == 5
    with pytest.raises(meshloop.UserError, match="Did you mean 'poll_seconds'"):
        make_runtime({"pol_seconds": 1})
    with pytest.raises(meshloop.UserError, match="compile_cache must be bool"):
        make_runtime({"compile_cache": "maybe"})


def test_the_cache_folder_is_private(tmp_path):
    runtime = make_runtime({"cache_dir": str(tmp_path)})
    folder = cache_folder(runtime, "compiled")
    assert folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o777)
    with pytest.raises(meshloop.UserError, match="Other users"):
        cache_folder(runtime, "compiled")


def test_only_known_devices_have_a_peak():
    assert hardware.peak_flops("NVIDIA H100 80GB HBM3") == 989e12
    assert hardware.peak_flops("NVIDIA H100 NVL") is None
    assert hardware.peak_flops("cpu") is None
