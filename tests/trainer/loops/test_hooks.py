"""An author's optimizer, hooks, task and model state, in the one training loop."""

import dataclasses

import fiddle as fdl
import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from meshloop.trainer.core.errors import RunError
from own_models import Bigram, Own
from support import Tiny, arrays, assert_same_state, losses, metrics, steps

import meshloop


class Recorder(meshloop.Hook):
    def __init__(self):
        self.calls = []

    def before_training(self, trainer):
        self.calls.append(("start", trainer.step))

    def after_step(self, step, metrics, state):
        self.calls.append((step, int(state.step), metrics["loss"]))

    def after_evaluation(self, step, dataset, metrics):
        self.calls.append((step, dataset))

    def after_training(self, step, state):
        self.calls.append(("end", step))


def with_hook(hook, **knobs):
    class Hooked(Own):
        def hooks(self):
            return [*super().hooks(), hook]

    return Hooked(summary_interval_steps=1, **knobs)


def test_a_hook_sees_every_step_and_changes_nothing():
    meshloop.train_and_evaluate(with_hook(hook := Recorder()), "job", eval_on_test=True)
    seen = [(step, step, loss) for step, loss in enumerate(losses("job"), 1)]
    assert hook.calls == [("start", 0), *seen, (6, "test"), ("end", 6)]
    meshloop.train_and_evaluate(Own, "plain")
    assert_same_state(arrays("job", 6), arrays("plain", 6))


def test_a_hook_may_replace_the_state_and_its_failure_loses_no_due_checkpoint():
    class Meddler(meshloop.Hook):
        def after_step(self, step, metrics, state):
            if step == 4:
                raise KeyError("a bug")
            return state.replace(params=jax.tree.map(lambda x: x * 0, state.params))

    with pytest.raises(KeyError, match="a bug"):
        meshloop.train_and_evaluate(with_hook(Meddler(), save_interval_steps=2), "job")
    assert steps("job") == [2, 4]
    assert losses("job")[1:] == pytest.approx([np.log(7)] * 3)


class Lion(Own):
    def learning_rate_schedule(self):
        return optax.linear_schedule(0.1, 0, 6)

    def gradient_transformation(self, schedule):
        return optax.chain(optax.add_noise(0.01, 0.5, key=0), optax.lion(schedule))


def test_any_optimizer_follows_its_schedule_and_resumes_exactly():
    meshloop.train_and_evaluate(Lion(summary_interval_steps=1, save_interval_steps=1), "job")
    assert [row["learning_rate"] for row in metrics("job")] == pytest.approx(
        np.linspace(0.1, 0, 7)[:6]
    )
    before, after = (arrays("job", step)["params.head.bias"] for step in (1, 2))
    np.testing.assert_allclose(abs(after - before), 0.1 * 5 / 6, rtol=1e-2)
    meshloop.train_and_evaluate(
        Lion, "resumed", restore_checkpoint_dir="job", restore_checkpoint_step=3
    )
    assert_same_state(arrays("job", 6), arrays("resumed", 6))


def test_a_learners_direction_has_optaxs_sign():
    class Adam(meshloop.Learner):
        def direction(self):
            return optax.adamw(1.0)

    learner, params = Adam(learning_rate=0.1, num_steps=1), {"w": np.float32([1])}
    learner.check(params)
    assert learner.update(0, params, params, learner.init(params))[0]["w"] == pytest.approx(
        0.9, abs=1e-3
    )


class Normed(Bigram):
    def setup(self):
        super().setup()
        self.norm = nn.BatchNorm(momentum=0.5)

    def compute_predictions(self, batch):
        is_training = self.is_mutable_collection("batch_stats")
        return self.head(
            self.norm(self.table(batch["inputs"]), use_running_average=not is_training)
        )


class Signed(Bigram):
    def compute_loss(self, logits, batch):
        return {"loss": (logits[..., 0].sum(), 0.0)}, {}


def with_model(kind, base=Own):
    class Changed(base):
        def task(self):
            return fdl.copy_with(super().task(), model=fdl.Config(kind, ""))

    return Changed


def test_batch_statistics_are_synchronized_saved_and_used():
    experiment, found = with_model(Normed), []
    for job, mesh in (("spmd", {"data": -1}), ("pmap", None)):
        knobs = {"batch_size": 8, "microbatches": 2, "save_interval_steps": 3, "mesh": mesh}
        result = meshloop.train_and_evaluate(experiment(**knobs), job, eval_on_test=True)
        found.append(
            (result["eval_test"]["loss"], arrays(job, 6)["model_state.batch_stats.norm.var"])
        )
    assert found[0][0] == pytest.approx(found[1][0], abs=1e-4)
    np.testing.assert_allclose(found[0][1], found[1][1], atol=1e-5)
    assert abs(found[0][1] - 1).min() > 0.1
    scores = meshloop.evaluate(experiment, "spmd", recompute=True, restore_checkpoint_step=6)
    assert scores["test"][0]["loss"] == found[0][0]
    assert meshloop.infer(experiment, "spmd")["test"][0]["examples"] == 41
    meshloop.train_and_evaluate(
        experiment, "again", restore_checkpoint_dir="spmd", restore_checkpoint_step=3
    )
    assert_same_state(arrays("spmd", 6), arrays("again", 6))


def test_a_batch_whose_weights_cancel_is_still_learned_from():
    meshloop.train_and_evaluate(with_model(Signed)(summary_interval_steps=1, batch_size=4), "job")
    assert losses("job")[-1] < losses("job")[0] - 1


def test_verify_checks_the_authors_task():
    @dataclasses.dataclass(kw_only=True)
    class Averaging(meshloop.Task):
        def forward(self, params, batch, key=None):
            found, rows = super().forward(params, batch, key)
            return {"loss": (found["loss"][0] / found["loss"][1], 1.0)}, rows

    class Changed(Own):
        def task(self):
            fdl.update_callable(task := super().task(), Averaging)
            return task

    with pytest.raises(RunError, match="accumulation agrees"):
        meshloop.verify(Changed)


def test_an_own_language_model_evaluates_on_the_built_in_text():
    class Small(nn.Module):
        @nn.compact
        def compute_predictions(self, batch):
            return nn.Embed(257, 257)(batch["inputs"])

        def compute_loss(self, logits, batch):
            each = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
            return {"loss": ((each * batch["weights"]).sum(), batch["weights"].sum())}, {}

    class Changed(Tiny):
        def task(self):
            return fdl.copy_with(super().task(), model=fdl.Config(Small))

    result = meshloop.train_and_evaluate(Changed(batch_size=256), "job", eval_on_test=True)
    assert result["eval_validation"]["loss"] < np.log(257)
