"""Runs the accelerators' kernels on the CPU: Pallas interpreted, and cuDNN as its manual says."""

import contextlib
import types
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as library
from jax.experimental.pallas import tpu as pltpu
from jax.pallas import mosaic_gpu as plgpu
from meshloop.trainer.core.hardware import ACCELERATORS
from meshloop.trainer.kernels import target
from meshloop.trainer.kernels.gpu import cudnn

TARGETS = {name: target.Target.named(chip) for name, chip in ACCELERATORS.items()}


def _scores(query, key, value, bias, _, key_counts, _q, _k, table, _v, **settings):
    """With the values that they weigh."""
    if table.size:
        key, value = (
            x[table[:, 0, :, 0]].reshape(len(table), -1, *x.shape[2:]) for x in (key, value)
        )
    group = query.shape[2] // key.shape[2]
    key, value = (jnp.repeat(jnp.float32(x), group, axis=2) for x in (key, value))
    scores = settings["scale"] * jnp.einsum("bqhd,bkhd->bhqk", jnp.float32(query), key)
    scores += bias if bias.size else 0
    distance = jnp.arange(query.shape[1])[:, None] - jnp.arange(key.shape[1])
    visible = distance < (settings["sliding_window_length"] or 2**30)
    if settings["mask_type"] is library.MaskType.CAUSAL:
        visible &= distance >= 0
    if settings["mask_type"] is library.MaskType.PADDING:
        visible &= jnp.arange(key.shape[1]) < key_counts[:, None, None, None]
    return jnp.where(visible, scores, -jnp.inf), value


def _forward(query, *arguments, **settings):
    scores, value = _scores(query, *arguments[:-1], **settings)
    mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), value)
    return mixed.astype(query.dtype), jax.nn.logsumexp(scores, axis=-1)


def _backward(*arguments, **settings):
    """As flash attention does it, from the denominators and the output that it is given."""
    qkv, others, (log_totals, out, gradient, _) = arguments[:3], arguments[3:10], arguments[10:]
    (scores, value), pull_back = jax.vjp(lambda *x: _scores(*x, *others, **settings), *qkv)
    probs, gradient = jnp.exp(scores - log_totals[..., None]), jnp.float32(gradient)
    along = jnp.einsum("bqhd,bqhd->bhq", gradient, jnp.float32(out))[..., None]
    d_scores = probs * (jnp.einsum("bqhd,bkhd->bhqk", gradient, value) - along)
    return pull_back((d_scores, jnp.einsum("bhqk,bqhd->bkhd", probs, gradient)))


@contextlib.contextmanager
def interpreted(name, simply=False):
    """`gpu` is this machine's own, on which the kernels really run."""
    if name == "gpu":
        assert target.current().platform == "gpu"
        with mock.patch.object(target, "_fall_back", side_effect=AssertionError):
            yield
        return
    emulated = types.SimpleNamespace(
        _dot_product_attention_fwd_impl=_forward,
        _dot_product_attention_bwd_impl=_backward,
        MaskType=library.MaskType,
        AttentionLayout=library.AttentionLayout,
    )
    is_tpu = name.startswith("tpu")
    with (
        target.use(TARGETS[name]),
        pltpu.force_tpu_interpret_mode(simply or pltpu.InterpretParams())
        if is_tpu
        else plgpu.force_gpu_interpret_mode(),
        mock.patch.object(cudnn, "_library", lambda: emulated),
        mock.patch.object(target, "_fall_back", side_effect=AssertionError),
    ):
        yield
