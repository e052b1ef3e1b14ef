"""A mixture of experts in place of a block's MLP: the router, and how evenly it routes."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from ..core.contracts import Metrics, Tree
from ..layers.experts import mix_experts
from ..layers.linear import project, weight
from .activations import activate
from .config import DecoderConfig

ROUTER_METRICS = ("router_balance", "router_peak_load", "router_entropy")


class Mixture(nn.Module):
    config: DecoderConfig

    @nn.compact
    def __call__(self, x: jax.Array, real: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """Also returns the `ROUTER_METRICS` of each row's `real` tokens, [batch, 3]."""
        config, shape = self.config, self.config.architecture
        count, inner, width = shape.num_experts, shape.mlp_dim, shape.model_dim
        # Always in float32, since rounding would change which experts are chosen.
        router = weight(self, "router", (count, width), (None, "embed"), width**-0.5)
        odds = jax.nn.softmax(project(x, router, "float32"))
        chosen = _largest(odds, shape.experts_per_token)
        gates = (chosen * odds[..., None, :]).sum(-1)
        if shape.normalize_gates:
            gates /= gates.sum(-1, keepdims=True)

        ups = ("gate", "up") if shape.gated_mlp else ("up",)
        weights = {
            name: weight(
                self,
                f"{name}_kernel",
                (count, inner, width),
                ("experts", "mlp", "embed"),
                config.init_std,
            )
            for name in ups
        }
        weights["down"] = weight(
            self,
            "down_kernel",
            (count, width, inner),
            ("experts", "embed", "mlp"),
            config.output_std,
        )
        names = dict.fromkeys(ups, ("experts", "mlp", None)) | {"down": ("experts", None, "mlp")}

        def expert(own: Tree, x: jax.Array, gate: jax.Array) -> jax.Array:
            y = activate(shape.activation, *(project(x, own[name], config.dtype) for name in ups))
            return project(y * gate, own["down"], config.dtype)

        y = mix_experts(expert, weights, names, x, chosen.argmax(-1), gates)
        return y, _routing(odds, chosen, jnp.ones(x.shape[:2]) if real is None else real)


def _largest(odds: jax.Array, count: int) -> jax.Array:
    """One-hot, [..., count, experts]. Unlike `top_k`, the compiler can split this by rows."""
    chosen = []
    for _ in range(count):
        chosen.append(jax.nn.one_hot(odds.argmax(-1), odds.shape[-1], dtype=bool))
        odds = jnp.where(chosen[-1], -1, odds)
    return jnp.stack(chosen, axis=-2)


def _routing(odds: jax.Array, chosen: jax.Array, real: jax.Array) -> jax.Array:
    share = (real / jnp.maximum(real.sum(1, keepdims=True), 1))[..., None]
    load = (chosen.mean(2) * share).sum(1) * odds.shape[-1]
    entropy = jax.scipy.special.entr(jax.lax.stop_gradient(odds))
    balance = (load * (odds * share).sum(1)).sum(-1)
    return jnp.stack([balance, load.max(-1), (entropy * share).sum((1, 2))], axis=-1)


def router_metrics(routing: jax.Array, row_weights: jax.Array, loss_weight: float) -> Metrics:
    """Balance is measured within each row. A product of means over the whole batch would change
    with the way in which rows fall among devices and microbatches."""
    sums, total = (routing * row_weights[:, None]).sum(0), row_weights.sum()
    metrics = {name: (sums[index], total) for index, name in enumerate(ROUTER_METRICS)}
    return metrics | {"auxiliary_loss": (loss_weight * sums[0], total)}
