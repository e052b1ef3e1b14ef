"""The training step and the evaluation step, written once for both backends."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ..backends.base import Backend
from ..core import trees
from ..core.contracts import Batch, Metrics, Tree
from .task import Task, TrainState

Forward = Callable[[Tree, Batch], tuple[Metrics, Batch]]


def train_step(
    task: Task, backend: Backend, microbatches: int, state: TrainState, batch: Batch
) -> tuple[TrainState, tuple[Metrics, dict[str, jax.Array]]]:
    learner = task.learner
    assert learner
    gradients, metrics = gradient_step(task, backend, microbatches, state, batch)
    named, (total, weight) = trees.flatten(state.params), metrics["loss"]
    trainable = {name: named[name] for name in gradients}
    params, opt_state, norm = learner.update(state.step, trainable, gradients, state.opt_state)
    # Early on the average follows closely, so that it forgets the initial weights.
    decay = jnp.minimum(learner.ema_decay, (1 + state.step) / (10 + state.step))
    ema = {name: old + (1 - decay) * (params[name] - old) for name, old in state.ema.items()}

    finite = jnp.isfinite(norm) & jnp.isfinite(total)
    params, opt_state, ema = jax.tree.map(
        functools.partial(jnp.where, finite & (weight > 0)),
        (params, opt_state, ema),
        (trainable, state.opt_state, state.ema),
    )
    gauges = {"grad_norm": norm, "learning_rate": learner.rate_at(state.step)}
    state = state.replace(
        step=state.step + 1,
        params=trees.fill(state.params, params),
        opt_state=opt_state,
        ema=ema,
        skipped_steps=state.skipped_steps + ~finite,
        skipped_in_a_row=jnp.where(finite, 0, state.skipped_in_a_row + 1),
    )
    gauges |= {"skipped_steps": state.skipped_steps, "skipped_in_a_row": state.skipped_in_a_row}
    return state, (metrics, gauges)


def gradient_step(
    task: Task, backend: Backend, microbatches: int, state: TrainState, batch: Batch
) -> tuple[dict[str, jax.Array], Metrics]:
    """Differentiates the sum of the loss and divides once, by the weight of the whole batch. The
    result therefore does not depend on how rows fall among devices and microbatches."""
    assert task.learner
    named = trees.flatten(state.params)
    trainable = {name: named[name] for name in task.learner.trainable(named)}
    step_key = jax.random.fold_in(jax.random.wrap_key_data(state.rng), state.step)

    def loss_sum(trainable: dict[str, Any], part: Batch) -> tuple[jax.Array, Metrics]:
        row_keys = jax.vmap(jax.random.fold_in, (None, 0))(step_key, part["row_ids"])
        params = trees.fill(state.params, trainable)
        metrics, _ = task.forward(params, {**part, "row_keys": row_keys}, row_keys[0])
        return metrics["loss"][0] + metrics.get("auxiliary_loss", (0, 0))[0], metrics

    def run(part: Batch) -> tuple[Tree, None]:
        return jax.grad(loss_sum, has_aux=True)(trainable, part), None

    gradients, metrics = backend.sum(_accumulate(run, batch, backend, microbatches)[0])
    weight = metrics["loss"][1]
    return jax.tree.map(
        lambda gradient: gradient / jnp.where(weight, weight, 1), gradients
    ), metrics


def forward_step(
    apply: Forward, backend: Backend, microbatches: int, params: Tree, batch: Batch
) -> tuple[Metrics, Batch]:
    """The summed metrics and the per-row outputs of `apply(params, batch)`."""
    forward = jax.jit(functools.partial(apply, params))

    def run(part: Batch) -> tuple[Metrics, Batch]:
        """Skips a microbatch that is all padding, as at the end of a small set."""
        if microbatches == 1:
            return forward(part)
        return jax.lax.cond((part["row_ids"] >= 0).any(), forward, _zeros_for(forward), part)

    metrics, outputs = _accumulate(run, batch, backend, microbatches)
    return backend.sum(metrics), backend.gather(outputs)


def _accumulate(
    run: Callable[[Batch], tuple[Tree, Tree]], batch: Batch, backend: Backend, count: int
) -> tuple[Tree, Tree]:
    """Sums the first result of `run` over `count` microbatches, and joins the second by row."""
    if count == 1:
        return run(batch)
    shards, run = backend.shards_in_step, jax.jit(run)

    # Each microbatch takes some of every shard's rows, so no row moves between devices.
    def split(x: jax.Array) -> jax.Array:
        rest = x.shape[1:]
        return x.reshape(shards, count, -1, *rest).swapaxes(0, 1).reshape(count, -1, *rest)

    def join(x: jax.Array) -> jax.Array:
        rest = x.shape[2:]
        return x.reshape(count, shards, -1, *rest).swapaxes(0, 1).reshape(-1, *rest)

    def add(sums: Tree, part: Batch) -> tuple[Tree, Tree]:
        summed, per_row = run(part)
        return jax.tree.map(jnp.add, sums, summed), per_row

    parts = jax.tree.map(split, batch)
    zeros, _ = _zeros_for(run)(jax.tree.map(lambda x: x[0], parts))
    sums, per_row = jax.lax.scan(add, zeros, parts)
    return sums, jax.tree.map(join, per_row)


def _zeros_for(function: Callable[[Batch], Tree]) -> Callable[[Batch], Tree]:
    def zeros(part: Batch) -> Tree:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(function, part))

    return zeros
