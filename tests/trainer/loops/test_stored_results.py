"""A stored result is reused only when all that decides it is the same."""

import pathlib
import pydoc_data.topics
import random
import shutil
import sys

import pytest
from hub_support import edit_json, write_model
from meshloop.registry import load_module
from support import Tiny, metrics, records, steps, write_lines
from text_support import CHATML

import meshloop
from meshloop import UserError

SHARDED = {"fsdp": 2, "tensor": 2}
REUSED = "reusing the stored result"
MODULE = """
import dataclasses
import fiddle as fdl
import meshloop
import NAME_helper
from meshloop.configs import hf
from meshloop.trainer.data.text.dataset import TextDataset

class Model(meshloop.Decoder):
    def normalize(self, x):
        import NAME_late
        return super().normalize(x) * 1.0 * NAME_helper.SCALE * NAME_late.SCALE

@dataclasses.dataclass(kw_only=True)
class Data(TextDataset):
    factors: list[float] = ()
    table: str = ""

    def batches(self, start, rows):
        factor = sum(self.factors) * float(open(self.table).read())
        for batch in super().batches(start, rows):
            yield batch | {"weights": batch["weights"] * factor}

@meshloop.register
class Mine(hf.Pretrained):
    factors: list[float] = [1.0]

    def task(self):
        task = super().task()
        fdl.update_callable(task.model, Model)
        return task

    def datasets(self):
        [data] = super().datasets()
        fdl.update_callable(data, Data)
        data.factors, data.table = self.factors, "table.txt"
        return [data]
"""
KNOBS = [
    *({"add_bos": True}, {"seq_len": 8}, {"dtype": "bfloat16"}, {"factors": [1.0, 2.0]}),
    *({"seed": 5}, {"temperature": 2.0}, {"banned_tokens": [65]}, {"weight_dtype": "int8"}),
    *({"columns": {"other": "text"}}, {"batch_size": 4}, {"stop": "e"}, {"mesh": None}),
]
MODES = {
    "eval": meshloop.evaluate,
    "decode": lambda *arguments: meshloop.decode(*arguments, once=True),
    "infer": meshloop.infer,
}


def replace(path, old, new):
    path = pathlib.Path(path)
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def outputs(job, mode):
    folder = {"eval": "eval_out", "decode": "decoder_out", "infer": "output"}[mode]
    return {path.name: path.read_text() for path in pathlib.Path(job).glob(f"{folder}/*/[!.]*")}


def change_one_thing_at_a_time(seed, count, capsys):
    name, chance = f"mine_{seed}", random.Random(seed)
    knobs = {"pretrained": write_model(), "dtype": "float32", "mesh": SHARDED, "batch_size": 2}
    knobs |= {"max_new_tokens": 4, "temperature": 1.0, "decode_slots": 2}
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    knobs["eval_files"] = write_lines(
        "a.jsonl", [{"messages": chat}, {"text": "ab", "other": "cde"}]
    )
    knobs["decode_files"] = write_lines("b.jsonl", [{"messages": chat[:1]}, {"prompt": "ab"}])
    pathlib.Path(f"{name}.py").write_text(MODULE.replace("NAME", name))
    for helper in ("helper", "late"):
        pathlib.Path(f"{name}_{helper}.py").write_text("SCALE = 1")
    pathlib.Path("table.txt").write_text("1")
    changes = [
        lambda: replace("a.jsonl", "Hello", "Jello"),
        lambda: replace("b.jsonl", "Hi", "Ho"),
        lambda: replace("table.txt", "1", "3"),
        lambda: replace(f"{name}.py", "* 1.0", "* 2.0"),
        lambda: replace(f"{name}_helper.py", "1", "1.5"),
        lambda: replace(f"{name}_late.py", "1", "0.5"),
        lambda: pathlib.Path("model/chat_template.jinja").write_text("Hm. " + CHATML),
        lambda: edit_json("model/config.json", rope_theta=5.0),
        lambda: edit_json("model/generation_config.json", eos_token_id=list(range(128))),
        lambda: write_model(std=0.5),
        *(lambda change=change: knobs.update(change) for change in KNOBS),
    ]

    def run(mode, job):
        for module in [module for module in sys.modules if module.startswith(name)]:
            del sys.modules[module]  # As a new process would find them.
        load_module(f"{name}.py")
        [[row]] = MODES[mode](meshloop.get_model(f"{name}.Mine")(**knobs), job).values()
        return {k: v for k, v in row.items() if "per_second" not in k}, outputs(job, mode)

    for change in [lambda: None, *chance.sample(changes, count)]:
        change()
        for mode in MODES:
            assert run(mode, "used") == run(mode, "fresh")
            shutil.rmtree("fresh")
    capsys.readouterr()
    for mode in MODES:
        run(mode, "used")
        assert REUSED in capsys.readouterr().err


@pytest.mark.extended
def test_after_any_change_each_mode_equals_a_fresh_folders(capsys):
    change_one_thing_at_a_time(0, 2, capsys)


@pytest.mark.extended
@pytest.mark.long
def test_the_same_for_every_change(capsys):
    change_one_thing_at_a_time(1, 22, capsys)


@pytest.fixture
def sets():
    return [
        write_lines(f"{n}.jsonl", [{"text": text}]) for n, text in enumerate(["the the", "\1\2\3"])
    ]


def test_a_reused_result_says_so_and_recompute_or_an_altered_output_redoes_it(sets, capsys):
    experiment = Tiny(eval_files=sets[0], num_train_steps=2)
    meshloop.train_and_evaluate(experiment, "job", eval_on_test=True)

    def is_reused(**flags):
        meshloop.evaluate(experiment, "job", **flags)
        return REUSED in capsys.readouterr().err

    assert is_reused()
    assert not is_reused(recompute=True)
    next(pathlib.Path("job").glob("eval_out/*/*")).write_text("")
    assert not is_reused() and records("job", "eval", 2)


@pytest.mark.extended
def test_each_step_is_scored_with_its_own_architecture(sets):
    knobs = {"eval_files": sets[0], "init_std": 0.5, "eval_interval_steps": 2}
    meshloop.train_and_evaluate(Tiny(num_train_steps=2, **knobs), "job", eval_on_test=True)
    changed = Tiny(num_train_steps=4, rope_theta=2.0)
    meshloop.train_and_evaluate(changed, "job", eval_on_test=True, allow_config_change=True)
    expected = metrics("job", "eval_test_validation")
    assert meshloop.evaluate(changed, "job", recompute=True)["validation"] == expected


@pytest.mark.parametrize("save_best", [True, False])
def test_early_stopping_starts_over_on_another_set_and_only_then(sets, save_best):
    knobs = {"early_stopping_patience": 2, "eval_interval_steps": 1, "save_best": save_best}
    knobs |= {"best_metric": "weight", "num_train_steps": 20}
    assert meshloop.train_and_evaluate(Tiny(eval_files=sets[1], **knobs), "job")["step"] == 3
    assert meshloop.train_and_evaluate(Tiny(num_train_steps=30), "job")["step"] == 3
    assert meshloop.train_and_evaluate(Tiny(eval_files=sets[0]), "job")["step"] == 5


@pytest.mark.extended
def test_a_sweep_ranks_all_trials_on_todays_data_and_by_their_best_step(sets):
    knobs = {"num_train_steps": 2, "eval_interval_steps": 1, "save_best": True}
    experiment = Tiny(eval_files=sets[0], best_metric="weight", **knobs)
    meshloop.sweep(experiment, "sweep", space={"seed": [1]})
    shutil.copy(sets[1], sets[0])
    trials = meshloop.sweep(experiment, "sweep", space={"seed": [1, 2]})
    assert [(trial["step"], trial["value"]) for trial in trials] == [(1, 2), (1, 2)]


@pytest.mark.extended
def test_a_job_keeps_the_built_in_text_that_it_began_with(monkeypatch):
    first = meshloop.train_and_evaluate(Tiny(num_train_steps=2), "job", eval_on_test=True)
    monkeypatch.setattr(pydoc_data.topics, "topics", {"a": "Another Python's text."})
    assert meshloop.evaluate(Tiny, "job", recompute=True)["validation"] == [
        first["eval_validation"]
    ]
    meshloop.train_and_evaluate(Tiny(num_train_steps=4), "job")
    assert steps("job") == [2, 4]


def test_prompts_on_the_command_line_go_before_a_stored_file():
    path = write_lines("a.jsonl", [{"prompt": "stored"}])
    meshloop.train_and_evaluate(Tiny(num_train_steps=0, decode_files=path), "job")
    meshloop.decode(Tiny(prompts="Hello", mesh=SHARDED), "job", once=True)
    assert [row["prompt"] for row in records("job", "decoder", 0)] == ["Hello"]
    with pytest.raises(UserError, match="both set"):
        meshloop.decode(Tiny(prompts="Hello", decode_files=path), "job", once=True)
