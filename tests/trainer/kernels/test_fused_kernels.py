"""Each accelerator's form of a kernel against the reference, gradients too."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerator_support import TARGETS, interpreted
from kernel_support import assert_same_with_gradients, normal
from meshloop.trainer.backends.mesh import make_mesh
from meshloop.trainer.core import console
from meshloop.trainer.core.axes import logical_axes
from meshloop.trainer.kernels import attention, paged_attention, target
from meshloop.trainer.kernels.gpu import attention as gpu_attention
from meshloop.trainer.kernels.gpu import grouped_matmul as gpu_experts
from meshloop.trainer.kernels.grouped_matmul import mix_experts
from meshloop.trainer.kernels.masks import AttentionMask
from meshloop.trainer.kernels.page_store import Store

SLOW = pytest.mark.extended
SINKS = np.float32([-2, 0.5, 2, 4])


def on_gpu(*cases):
    return [pytest.param("gpu", *case, None, marks=pytest.mark.gpu) for case in cases]


def rounded(*shape, seed=0, std=1.0):
    return (std * normal(*shape, seed=seed)).astype(jnp.bfloat16).astype(np.float32)


@contextlib.contextmanager
def placed(sizes):
    mesh = sizes and make_mesh(sizes)
    with jax.set_mesh(mesh), logical_axes(mesh) if mesh else contextlib.nullcontext():
        yield


@pytest.mark.parametrize(
    ("name", "length", "mask", "mesh"),
    [
        ("h100", 33, {"window": 9}, None),
        ("h100", 33, {"causal": False, "segment_ids": None}, None),
        ("h100", 150, {}, None),
        ("h100", 150, {"window": 21}, None),
        ("h100", 32, {"sinks": SINKS}, {"sequence": 2, "tensor": 2}),
        pytest.param("h100", 150, {"window": 21, "sinks": SINKS}, None, marks=SLOW),
        pytest.param("tpu-v5e", 100, {"sinks": SINKS, "softcap": 1.5}, None, marks=SLOW),
        *on_gpu((150, {"window": 21, "sinks": SINKS})),
        *on_gpu((33, {"window": 9}), (33, {"causal": False, "segment_ids": None})),
        *on_gpu((150, {}), (150, {"window": 21}), (1024, {}), (1024, {"segment_ids": None})),
        *on_gpu((1001, {"window": 300}), (1024, {"window": 300, "segment_ids": None})),
        ("tpu-v5e", 100, {"window": 30}, None),
        pytest.param("tpu-v5e", 384, {}, None, marks=SLOW),
        pytest.param("tpu-v5e", 100, {"causal": False, "segment_ids": None}, None, marks=SLOW),
    ],
)
def test_attention(name, length, mask, mesh, monkeypatch):
    if length == 150:
        monkeypatch.setattr(gpu_attention, "_LONGEST_WHOLE_ROW", 64)
        monkeypatch.setattr(gpu_attention, "_QUERY_BLOCK", 64)
    segments = np.sort(np.random.default_rng(length).integers(0, 4, (2, length)))
    mask = AttentionMask(**{"segment_ids": segments} | mask)

    def run(function, dtype, sinks, *qkv):
        return jnp.float32(function(*qkv, mask._replace(sinks=sinks), 0.125, dtype))

    # The TPU's own interpreter cannot take a kernel under vmap.
    with interpreted(name, simply=True), placed(mesh):
        assert_same_with_gradients(
            functools.partial(run, attention.attention, "bfloat16"),
            functools.partial(run, attention.reference, "float32"),
            mask.sinks,
            rounded(2, length, 4, 64),
            rounded(2, length, 2, 64, seed=1),
            rounded(2, length, 2, 64, seed=2),
            tolerance=0.02,
        )


@pytest.mark.parametrize(
    ("name", "length", "window", "mesh"),
    [
        ("h100", 1, None, {"data": 2, "tensor": 2}),
        ("h100", 1, 40, None),
        ("h100", 20, None, None),
        ("h100", 20, 5, None),
        ("h100", 20, 70, None),
        *on_gpu((1, None), (1, 40), (20, None), (20, 5), (64, 70)),
        ("tpu-v5e", 1, None, None),
    ],
)
def test_paged_attention(name, length, window, mesh):
    chance, rows = np.random.default_rng(length), 6
    starts = np.int32([0, 15, 16, *chance.integers(0, 128 - length, rows - 3)])
    lengths = chance.integers(1, length + 1, rows, np.int32)
    table = chance.permutation(rows * 8).reshape(rows, 2, 4).astype(np.int32)
    placement = paged_attention.Placement(*map(jnp.asarray, (starts, lengths, table)), 16)
    pools = [rounded(2, rows * 8, 16, 128, seed=seed) for seed in (1, 2)]
    sinks = SINKS if mesh or window in (40, 5) else None
    mask = AttentionMask(window=window, sinks=sinks, softcap=1.5 if "tpu" in name else None)
    query = rounded(rows, length, 4, 128)

    def run(dtype, function):
        stores = (Store(jnp.asarray(pool, dtype)) for pool in pools)
        return function(query, *stores, placement, mask, 0.125, dtype)

    with interpreted(name), placed(mesh):
        found = np.float32(jax.jit(lambda: run("bfloat16", paged_attention.paged_attention))())
    expected = jax.jit(lambda: run("float32", paged_attention.reference))()
    real = np.arange(length) < lengths[:, None]
    np.testing.assert_allclose(found[real], expected[real], atol=0.03)


def plain_by_tile(x, stack, tiles, tile, is_backward):
    """With NaN where the kernel writes nothing."""
    owners = (jnp.arange(len(x))[:, None] // tile >= jnp.cumsum(tiles)).sum(1)
    own = (stack if is_backward else stack.mT).at[owners].get(mode="fill")
    return jnp.einsum("ni,nio->no", x, own)


def plain_by_expert(gradient, x, steps):
    owners = (jnp.arange(len(x))[:, None] // 64 >= jnp.cumsum(steps)).sum(1)
    products = jnp.float32(gradient)[:, :, None] * x[:, None]
    return jax.ops.segment_sum(products, owners, len(steps)).astype(x.dtype)


@pytest.mark.parametrize(
    ("name", "experts", "mesh"),
    [
        ("h100", (0, 2), None),
        *on_gpu([(0, 2)], [(0, 1, 2, 3)]),
        pytest.param("h100", (0, 1, 2, 3), None, marks=SLOW),
        pytest.param("h100", (0, 1, 2, 3), {"expert": 2, "tensor": 2}, marks=SLOW),
        pytest.param("tpu-v5e", (0, 1, 3), None, marks=SLOW),
    ],
)
def test_experts(name, experts, mesh, monkeypatch):
    if mesh:  # The GPU's interpreter cannot run on several devices at once.
        monkeypatch.setattr(gpu_experts, "_by_tile", plain_by_tile)
        monkeypatch.setattr(gpu_experts, "_by_expert", plain_by_expert)
    width = 64 if name == "h100" else 128
    picked = np.int32(experts)[np.argsort(normal(2, 40, len(experts)))[..., :2]]
    names = {"up": ("experts", "mlp", None), "down": ("experts", None, "mlp")}

    def expert(through, x, gate):
        return through("down", jnp.tanh(through("up", x)) * gate)

    def mix(weights, x, gates, dtype="bfloat16"):
        return jnp.float32(mix_experts(expert, weights, names, x, picked, gates, dtype))

    def reference(*inputs):
        with target.use(target.ANY_ACCELERATOR):
            return mix(*inputs, "float32")

    weights = {"up": rounded(4, 128, width, std=0.1), "down": rounded(4, width, 128, seed=1)}
    inputs = weights, rounded(2, 40, width), rounded(2, 40, 2)
    with interpreted(name), placed(mesh):
        assert_same_with_gradients(mix, reference, *inputs, tolerance=0.02)


def test_what_a_fused_kernel_cannot_take_uses_the_reference_and_says_so_once(capsys):
    console.say_once.cache_clear()
    x, mask = normal(1, 5, 2, 12), AttentionMask()
    with target.use(TARGETS["h100"]):
        found = [attention.attention(x, x, x, mask, 1.0, "bfloat16") for _ in range(2)]
        np.testing.assert_array_equal(found[0], attention.reference(x, x, x, mask, 1, "bfloat16"))
    [line] = capsys.readouterr().err.splitlines()
    assert "No fused kernel for attention" in line and "multiple of 8" in line
