"""The training step and the evaluation step, written once for both backends."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ..backends.base import Backend
from ..core import trees
from ..core.protocols import Batch, Metrics, Tree
from ..kernels import tuning
from .microbatches import accumulate, zeros_for
from .task import Task, TrainState

Forward = Callable[[Tree, Batch], tuple[Metrics, Batch]]
Results = tuple[Metrics, dict[str, jax.Array]]


def train_step(
    task: Task, backend: Backend, microbatches: int, state: TrainState, batch: Batch
) -> tuple[TrainState, Results]:
    """One update, or as many on the same batch as the objective asks for."""
    count = task.objective.updates_per_batch if task.objective else 1
    if count == 1:
        return _update(task, backend, microbatches, state, batch)

    def again(state: TrainState, index: jax.Array) -> tuple[TrainState, Results]:
        numbered = batch | {"update": jnp.full(len(batch["row_ids"]), index)}
        updated, results = _update(task, backend, microbatches, state, numbered)
        return updated.replace(step=state.step), results

    state, each = jax.lax.scan(again, state, jnp.arange(count))
    results = jax.tree.map(jnp.sum, each[0]), jax.tree.map(lambda x: x[-1], each[1])
    return state.replace(step=state.step + 1), results


def _update(
    task: Task, backend: Backend, microbatches: int, state: TrainState, batch: Batch
) -> tuple[TrainState, Results]:
    learner = task.learner
    assert learner
    gradients, metrics, model_state = gradient_step(task, backend, microbatches, state, batch)
    named, (total, weight) = trees.flatten(state.params), metrics["loss"]
    trainable = {name: named[name] for name in gradients}
    params, opt_state, norm = learner.update(
        state.step, trainable, gradients, state.opt_state, total / _divisor(weight)
    )
    # Early on the average follows closely, so that it forgets the initial weights.
    decay = jnp.minimum(learner.ema_decay, (1 + state.step) / (10 + state.step))
    ema = {name: old + (1 - decay) * (params[name] - old) for name, old in state.ema.items()}

    finite = jnp.isfinite(norm) & jnp.isfinite(total)
    has_signal = (weight != 0) | (norm > 0)  # Weights of both signs may add up to zero.
    params, opt_state, ema, model_state = jax.tree.map(
        functools.partial(jnp.where, finite & has_signal),
        (params, opt_state, ema, model_state),
        (trainable, state.opt_state, state.ema, state.model_state),
    )
    gauges = {"grad_norm": norm, "learning_rate": learner.rate_at(state.step)}
    if learner.layer_stats:
        gauges |= _layer_stats(trainable, gradients, params)
    state = state.replace(
        step=state.step + 1,
        params=trees.fill(state.params, params),
        opt_state=opt_state,
        ema=ema,
        model_state=model_state,
        skipped_steps=state.skipped_steps + ~finite,
        skipped_in_a_row=jnp.where(finite, 0, state.skipped_in_a_row + 1),
    )
    gauges |= {"skipped_steps": state.skipped_steps, "skipped_in_a_row": state.skipped_in_a_row}
    return state, (metrics, gauges)


def _layer_stats(before: Tree, gradients: Tree, after: Tree) -> dict[str, jax.Array]:
    """Norms of the trained weights, grouped by the first part of their names."""
    stats = {}
    for layer in dict.fromkeys(name.partition(".")[0] for name in before):
        old, gradient, new = (
            {n: x for n, x in tree.items() if n.partition(".")[0] == layer}
            for tree in (before, gradients, after)
        )
        stats[f"grad_norm/{layer}"] = optax.tree.norm(gradient)
        stats[f"weight_norm/{layer}"] = optax.tree.norm(new)
        stats[f"update_norm/{layer}"] = optax.tree.norm(optax.tree.sub(new, old))
    return stats


def gradient_step(
    task: Task,
    backend: Backend,
    microbatches: int,
    state: TrainState,
    batch: Batch,
    dropout: bool = True,
) -> tuple[dict[str, jax.Array], Metrics, Tree]:
    """The gradients, the metrics and the new model state.

    It differentiates the sum of the loss and divides once, by the weight of the whole batch. The
    result therefore does not depend on how rows fall among devices and microbatches.
    """
    named = trees.flatten(state.params)
    trainable = {name: named[name] for name in task.trainable(named)}
    step_key = jax.random.fold_in(jax.random.wrap_key_data(state.rng), state.step)

    def loss_sum(trainable: dict[str, Any], part: Batch, model_state: Tree) -> tuple[Any, Any]:
        row_keys = jax.vmap(jax.random.fold_in, (None, 0))(step_key, part["row_ids"])
        params = trees.fill(state.params, trainable)
        bound = task.with_model_state(model_state, True, (state.reference, state.companions))
        part = {**part, "row_keys": row_keys}
        metrics, _ = bound.forward(params, part, row_keys[0] if dropout else None)
        total = metrics["loss"][0] + metrics.get("auxiliary_loss", (0, 0))[0]
        return total, (metrics, bound.model_state)

    def run(part: Batch, model_state: Tree) -> tuple[Tree, None, Tree]:
        gradients, (metrics, updated) = jax.grad(loss_sum, has_aux=True)(
            trainable, part, model_state
        )
        return (gradients, metrics), None, updated

    # Packing a batch of examples leaves a varying number of microbatches empty.
    stops_early = bool(task.objective) and "examples" in batch
    sums, _, model_state = accumulate(
        run, batch, state.model_state, backend, microbatches, stops_early
    )
    assert task.learner
    gradients = backend.sum(sums[0], tuning.transfer_dtype(task.learner.dtype))
    metrics = backend.sum(sums[1])
    divisor = _divisor(metrics["loss"][1])
    return jax.tree.map(lambda x: x / divisor, gradients), metrics, backend.average(model_state)


def _divisor(weight: jax.Array) -> jax.Array:
    return jnp.where(weight, jnp.abs(weight), 1)


def forward_step(
    apply: Forward, backend: Backend, microbatches: int, params: Tree, batch: Batch
) -> tuple[Metrics, Batch]:
    """The summed metrics and the per-row outputs of `apply(params, batch)`."""
    forward = jax.jit(functools.partial(apply, params))

    def run(part: Batch, _: None) -> tuple[Metrics, Batch, None]:
        """Skips a microbatch that is all padding, as at the end of a small set."""
        if microbatches == 1:
            results = forward(part)
        else:
            is_needed = (part["row_ids"] >= 0).any()
            results = tuning.skipping(is_needed, forward, zeros_for(forward), part)
        return results[0], results[1], None

    metrics, outputs, _ = accumulate(run, batch, None, backend, microbatches)
    return backend.sum(metrics), backend.gather(outputs)
