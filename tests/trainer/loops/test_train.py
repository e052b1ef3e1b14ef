import dataclasses
import pathlib

import fiddle as fdl
import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from meshloop.trainer.core.errors import RunError
from support import Tiny, arrays, assert_same_state, losses, metrics, steps, write_lines
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import meshloop
from meshloop import UserError, train_and_evaluate


def test_accumulation_weighs_tokens_not_microbatches():
    rows = [{"prompt": "q", "completion": "x" * (n - 1)} for n in (1, 3, 20, 60)]
    knobs = {"train_files": write_lines("a.jsonl", rows), "seq_len": 64, "packing": False}
    knobs |= {"optimizer": "sgd", "num_train_steps": 1, "learning_rate": 1.0, "clip_norm": None}
    train_and_evaluate(Tiny(mesh={"tensor": 2, "fsdp": 2}, **knobs), "whole")
    train_and_evaluate(Tiny(mesh=None, microbatches=2, **knobs), "split")  # Half are all padding.
    assert metrics("whole")[0]["weight"] == metrics("split")[0]["weight"] == 84
    assert losses("split") == pytest.approx(losses("whole"), abs=1e-5)
    split = arrays("split", 1)
    for name, expected in arrays("whole", 1).items():
        np.testing.assert_allclose(split[name], expected, atol=1e-5, err_msg=name)


@pytest.mark.extended
def test_evaluating_and_decoding_while_training_change_nothing():
    knobs = {"dropout": 0.1, "eval_interval_steps": 4, "mesh": {"fsdp": 4}}
    train_and_evaluate(Tiny(**knobs), "plain")
    result = train_and_evaluate(Tiny(**knobs), "busy", eval_on_test=True, decode_during_train=True)
    assert_same_state(arrays("plain", 6), arrays("busy", 6))
    assert [row["step"] for row in metrics("busy", "eval_test_validation")] == [4, 6]
    assert result["eval_validation"] == metrics("busy", "eval_test_validation")[-1]

    train, decode = (
        EventAccumulator(f"busy/summaries/{n}").Reload() for n in ("train", "decode_test_prompts")
    )
    assert [event.value for event in train.Scalars("loss")] == pytest.approx(losses("busy"))
    assert b"dropout = 0.1" in train.Tensors("config/text_summary")[0].tensor_proto.string_val[0]
    assert b"The " in decode.Tensors("samples/text_summary")[0].tensor_proto.string_val[0]
    assert "mfu" not in metrics("busy")[-1]


def test_frozen_weights_stay_and_have_no_optimizer_state_and_averages_are_used():
    train_and_evaluate(Tiny(freeze="^embedding|attention", ema_decay=0.9), "job")
    early, late = arrays("job", 2), arrays("job", 6)
    for name in (name for name in late if name.startswith("params.")):
        weight = name.removeprefix("params.")
        frozen = "embedding" in name or "attention" in name
        assert np.array_equal(early[name], late[name]) == frozen
        assert (
            any(other.startswith("opt_state") and other.endswith(weight) for other in late)
            != frozen
        )
        assert (f"ema.{weight}" in late) != frozen
    averaged, latest = (
        meshloop.evaluate(Tiny(use_ema=use), "job", restore_checkpoint_step=6)["validation"][0][
            "loss"
        ]
        for use in (True, False)
    )
    assert latest < averaged < latest + 0.1


def test_warm_start_by_rename_rules_and_lora():
    train_and_evaluate(Tiny(), "source")
    knobs = {"warm_start_dir": "source", "num_layers": 2, "lora_rank": 2}
    with pytest.raises(UserError, match=r"layer_1\..*warm_start_rules"):
        train_and_evaluate(Tiny(**knobs), "deeper")
    with pytest.raises(UserError, match="tokenizer does not match"):
        train_and_evaluate(Tiny(tokenizer="char", **knobs), "deeper")
    train_and_evaluate(Tiny(warm_start_rules={r"layer_1\.(.*)": r"layer_0.\1"}, **knobs), "deeper")
    source, deeper = arrays("source", 6), arrays("deeper", 6)
    for layer in ("layer_0", "layer_1"):
        np.testing.assert_array_equal(
            deeper[f"params.{layer}.mlp.up.kernel"], source["params.layer_0.mlp.up.kernel"]
        )
    assert np.abs(deeper["params.layer_1.mlp.up.lora_b"]).max() > 0


@dataclasses.dataclass(kw_only=True)
class Line(meshloop.Dataset):
    """Points on y = slope * x. Training rows in `poisoned` are NaN."""

    slope: float = 3.0
    poisoned: tuple[int, int] = (0, 0)
    size: int = 10**9

    def batches(self, start, rows):
        for first in range(start, self.size, self.batch_size):
            numbers = np.arange(first + rows.start, min(first + rows.stop, self.size))
            x = np.cos(numbers).astype(np.float32)
            bad = (numbers >= self.poisoned[0]) & (numbers < self.poisoned[1])
            yield {"x": x, "y": np.where(bad, np.nan, self.slope * x), "weights": np.ones_like(x)}


class Regression(nn.Module):
    @nn.compact
    def compute_predictions(self, batch):
        return nn.Dense(1, kernel_init=nn.initializers.zeros)(batch["x"][:, None])[:, 0]

    def compute_loss(self, predictions, batch):
        errors = jnp.square(predictions - batch["y"]) * batch["weights"]
        return {"loss": (errors.sum(), batch["weights"].sum())}, {}


class Fit(meshloop.Experiment):
    poisoned: tuple[int, int] = (0, 0)
    held_out_slope: float = 3.0
    training_sets: int = 1
    training_rows: int = 10**9
    batch_size = 6
    num_train_steps = 40
    summary_interval_steps = 1

    def task(self):
        learner = fdl.Config(
            meshloop.Learner, learning_rate=0.2, num_steps=40, optimizer="sgd", beta1=0.0
        )
        return fdl.Config(meshloop.Task, model=fdl.Config(Regression), learner=learner)

    def datasets(self):
        common = {"batch_size": self.batch_size}
        train = fdl.Config(
            Line,
            name="train",
            is_training=True,
            poisoned=self.poisoned,
            size=self.training_rows,
            **common,
        )
        return [train] * self.training_sets + [
            fdl.Config(Line, name="line", size=13, slope=self.held_out_slope, **common)
        ]


@pytest.mark.parametrize("mesh", [None, {"data": -1}])
def test_a_model_of_the_users_own_trains_past_a_few_non_finite_steps(mesh):
    result = train_and_evaluate(Fit(mesh=mesh, poisoned=(12, 24)), "job", eval_on_test=True)
    assert result["skipped_steps"] == 2
    assert losses("job")[2:4] == [None, None]
    assert result["eval_line"]["weight"] == 13
    assert result["eval_line"]["loss"] < 0.05
    assert meshloop.evaluate(Fit(mesh=mesh), "job")["line"] == [result["eval_line"]]


def test_non_finite_steps_that_persist_end_the_run():
    with pytest.raises(RunError, match="not finite in 10 steps in a row, up to step 12"):
        train_and_evaluate(Fit(poisoned=(12, 10**9)), "job")


def test_early_stopping_keeps_the_best_and_the_latest():
    knobs = {"held_out_slope": 1.0, "eval_interval_steps": 1, "save_best": True}
    knobs |= {
        "early_stopping_patience": 3,
        "save_max_to_keep": 1,
        "save_keep_interval_duration": None,
    }
    result = train_and_evaluate(Fit(**knobs), "job")
    best = int(np.argmin(losses("job", "eval_test_line"))) + 1
    assert 1 < best == result["step"] - 3
    assert steps("job") == [best, best + 3]
    assert [row["step"] for row in meshloop.evaluate(Fit(), "job")["line"]] == [best, best + 3]
    assert train_and_evaluate(Fit(), "job")["step"] == best + 3


@pytest.mark.parametrize("count", [0, 2])
def test_exactly_one_training_set(count):
    with pytest.raises(UserError, match=f"exactly one training set.* has {count}"):
        train_and_evaluate(Fit(training_sets=count), "job")
    assert not pathlib.Path("job").exists()


def test_data_that_ends_is_announced_and_the_work_is_saved():
    with pytest.raises(UserError, match="ended after step 5"):
        train_and_evaluate(Fit(training_rows=30), "job")
    assert steps("job") == [5]


def test_a_learned_prefix_is_all_that_trains():
    train_and_evaluate(Tiny(prefix_length=2), "job")
    early, late = arrays("job", 2), arrays("job", 6)
    moved = {
        name for name in late if name.startswith("params.") and (early[name] != late[name]).any()
    }
    assert moved == {f"params.layer_0.attention.prefix_{part}" for part in ("key", "value")}
