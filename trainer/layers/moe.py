"""A mixture of experts in place of a block's MLP: the router, and how evenly it routes."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from ..kernels.activations import Activation, activate
from ..kernels.grouped_matmul import Projection, mix_experts
from ..kernels.matmul import linear
from .context import current_context
from .linear import matrix, weight


class MoE(nn.Module):
    """From [batch, time, width] to the same. Each token takes its likeliest experts, which are
    MLPs. No token is dropped. A subclass may override `route` and `activate`."""

    hidden_dim: int
    num_experts: int
    experts_per_token: int = 2
    activation: Activation = "silu"
    gated: bool = True
    normalize_gates: bool = True
    """Whether the chosen experts' probabilities are scaled to add up to 1."""
    use_bias: bool = False
    """In the router and in the experts."""
    shared: nn.Module | None = None
    """An MLP that every token takes as well."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        context = current_context()
        options, count, width = context.options, self.num_experts, x.shape[-1]
        # Always in float32, since rounding would change which experts are chosen.
        router = weight(self, "router", (count, width), (None, "embed"), width**-0.5)
        logits = linear(x, router, "float32")
        if self.use_bias:
            logits += weight(self, "router_bias", (count,))
        probs, chosen, gates = self.route(logits)
        real = jnp.ones(x.shape[:2]) if context.real is None else context.real
        for name, value in _router_metrics(probs, chosen, real).items():
            self.sow("row_metrics", name, value)

        ups = ("gate", "up") if self.gated else ("up",)
        up = (count, self.hidden_dim, width), ("experts", "mlp", "embed"), options.init_std
        down = (count, width, self.hidden_dim), ("experts", "embed", "mlp"), options.output_std
        weights = {name: matrix(self, f"{name}_kernel", *up) for name in ups}
        weights["down"] = matrix(self, "down_kernel", *down)
        axes: dict[str, tuple[str | None, ...]] = dict.fromkeys(ups, ("experts", "mlp", None))
        axes["down"] = "experts", None, "mlp"
        for name in (f"{name}_bias" for name in ups if self.use_bias):
            axes[name] = "experts", "mlp"
            weights[name] = weight(self, name, (count, self.hidden_dim), axes[name])
        unbound = self.clone(parent=None)

        def expert(through: Projection, x: jax.Array, gate: jax.Array) -> jax.Array:
            return through("down", unbound.activate(*(through(name, x) for name in ups)) * gate)

        y = mix_experts(expert, weights, axes, x, chosen.argmax(-1), gates, options.dtype)
        if self.use_bias:  # Added here, it counts once however the experts are split.
            bias = weight(self, "down_bias", (count, width), (None, "embed"))
            y += linear((chosen * gates[..., None]).sum(-2), bias.T, options.dtype).astype(y.dtype)
        return y + self.shared(x) if self.shared else y

    def route(self, logits: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """From [..., experts]: the probabilities by which balance is measured, the choices as
        `top_one_hot` gives them, and the choices' weights. It may create parameters."""
        probs = jax.nn.softmax(logits)
        chosen = top_one_hot(probs, self.experts_per_token)
        return probs, chosen, self.gates(probs, chosen)

    def gates(self, scores: jax.Array, chosen: jax.Array) -> jax.Array:
        gates = (chosen * scores[..., None, :]).sum(-1)
        return gates / (gates.sum(-1, keepdims=True) + 1e-20) if self.normalize_gates else gates

    @nn.nowrap
    def activate(self, *projections: jax.Array) -> jax.Array:
        """What an expert makes of its `gate`, if it has one, and its `up`."""
        return activate(self.activation, *projections)


def top_one_hot(scores: jax.Array, count: int) -> jax.Array:
    """One-hot, [..., count, experts]. Unlike `top_k`, the compiler can split this by rows."""
    chosen = []
    for _ in range(count):
        chosen.append(jax.nn.one_hot(scores.argmax(-1), scores.shape[-1], dtype=bool))
        scores = jnp.where(chosen[-1], -jnp.inf, scores)
    return jnp.stack(chosen, axis=-2)


def _router_metrics(probs: jax.Array, chosen: jax.Array, real: jax.Array) -> dict[str, jax.Array]:
    """Balance is measured within each row. A product of means over the whole batch would change
    with the way in which rows fall among devices and microbatches."""
    share = (real / jnp.maximum(real.sum(1, keepdims=True), 1))[..., None]
    load = (chosen.mean(2) * share).sum(1) * probs.shape[-1]
    entropy = jax.scipy.special.entr(jax.lax.stop_gradient(probs))
    return {
        "router_balance": (load * (probs * share).sum(1)).sum(-1),
        "router_peak_load": load.max(-1),
        "router_entropy": (entropy * share).sum((1, 2)),
    }
