import os
import pathlib
import warnings

import pytest
from meshloop.configs import lm
from meshloop.registry import load_module
from meshloop.trainer.config import overrides, values
from meshloop.trainer.config.runtime import cache_folder, make_runtime
from meshloop.trainer.core import console, hardware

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
        ("mesh", "[" * 1200),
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


def test_an_annotated_knob_that_nothing_reads_is_refused():
    class Unread(lm.Quickstart):
        lr: float = 0.1

    with pytest.raises(meshloop.UserError, match=r"'lr'.*No method reads it"):
        Unread()


def test_a_knob_may_be_read_by_its_name():
    class TwoSets(lm.Quickstart):
        ood_eval_files: str = "a.txt"

        def datasets(self):
            return [*super().datasets(), self.text_dataset("ood", "ood_eval_files")]

    assert TwoSets(ood_eval_files="b.txt").datasets()[-1].source.files == "b.txt"


ANNOTATED = """
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal
import meshloop
from meshloop.configs import lm
if TYPE_CHECKING:
    from decimal import Decimal

type Width = int
type Many[T] = list[T] | None

@meshloop.register
class Known(lm.Quickstart):
    width: Width = 1
    widths: Many[Width] = None
    kind: Later = "a"
    _private: Decimal | None = None
    shared: ClassVar[Decimal]

    def task(self):
        return self.width, self.widths, self.kind

@meshloop.register
class Unknown(Known):
    price: Decimal | None = None

    def datasets(self):
        return self.price

type Later = Annotated[Literal["a", "b"], meshloop.Role.WEIGHTS]
"""


@pytest.mark.parametrize("as_strings", [False, True])
def test_aliases_and_later_names_are_types_like_any_other(as_strings):
    name = f"annotated_{as_strings:d}"
    future = "from __future__ import annotations" * as_strings
    pathlib.Path(f"{name}.py").write_text(future + ANNOTATED)
    load_module(f"{name}.py")
    known = meshloop.get_model(f"{name}.Known")()
    for knob, text in {"width": "3", "widths": "[4, 5]", "kind": "b"}.items():
        known.set_from_text(knob, text)
    assert known.task() == (3, [4, 5], "b")
    assert known.knobs()["kind"].roles == {meshloop.Role.WEIGHTS}
    with pytest.raises(meshloop.UserError, match="width must be int"):
        known.set_from_text("width", "wide")
    with pytest.raises(meshloop.UserError, match=r"knob price of Unknown.*Decimal"):
        meshloop.get_model(f"{name}.Unknown")()


def test_a_pattern_with_an_escape_gives_no_warning():
    experiment = lm.Quickstart()
    with warnings.catch_warnings(record=True, action="always") as caught:
        experiment.set_from_text("warm_start_rules", r"{'layer_3\.': 'layer_2.'}")
    assert experiment.warm_start_rules == {r"layer_3\.": "layer_2."}
    assert not caught


@pytest.mark.parametrize(
    ("text", "kind", "value"),
    [
        ("{A: 010, B: 12:30}", dict[str, str | int], {"A": "010", "B": "12:30"}),
        ("[no, 1.50, 2001-01-02, null]", list[str], ["no", "1.50", "2001-01-02", "null"]),
        ("[1e3, 2, none, '3']", list[int | str | None], [1000, 2, None, "3"]),
        ("{type: string, maxLength: 3}", dict, {"type": "string", "maxLength": 3}),
        ("[*.txt]", str | list[str], "[*.txt]"),
        ("[&more, b]", values.Texts, "[&more, b]"),
        ("[INST] Hi [/INST]", values.Texts, "[INST] Hi [/INST]"),
        ("'[/INST]'", values.Texts, "[/INST]"),
        ("['laughs']", values.Texts, ["laughs"]),
        ("[one, two]", values.Texts, ["one", "two"]),
        ("<|im_end|>", list[str], ["<|im_end|>"]),
        ("a.txt", list[str] | str, "a.txt"),
    ],
)
def test_an_unquoted_item_is_read_as_the_wanted_type(text, kind, value):
    assert values.parse("knob", text, kind) == value


@pytest.mark.parametrize(("knob", "text"), [("stop", "[/INST]"), ("prompts", "[laughs]")])
def test_text_never_loses_its_brackets(knob, text):
    with pytest.raises(meshloop.UserError, match="text in brackets, or a list of one"):
        lm.Quickstart().set_from_text(knob, text)


def test_a_knob_that_another_switches_off_is_reported(capsys):
    class ReadsIt(lm.Quickstart):
        def gradient_transformation(self, schedule):
            return self.beta2

    console.say_once.cache_clear()
    quiet = lm.Quickstart(beta2=0.9, rope_theta=5.0), ReadsIt(optimizer="sgd", beta2=0.9)
    for experiment in (*quiet, lm.Quickstart(optimizer="sgd")):
        overrides.warn_of_unused_knobs(experiment)
    assert not capsys.readouterr().err
    overrides.warn_of_unused_knobs(lm.CharGPT(optimizer="sgd", beta2=0.9, rope_theta=5.0))
    assert capsys.readouterr().err.splitlines() == [
        "beta2 has no effect with optimizer=sgd.",
        "rope_theta has no effect with positions=learned.",
    ]
