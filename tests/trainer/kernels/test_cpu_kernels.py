"""Each of the CPU's kernels against its reference, on random shapes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cpu_support import assert_as_the_reference, guarded
from kernel_support import normal
from meshloop.trainer.kernels import target, tuning
from meshloop.trainer.kernels.activations import activate
from meshloop.trainer.kernels.attention import attention
from meshloop.trainer.kernels.cpu.launch import untouched_zeros
from meshloop.trainer.kernels.cpu.packed import Bundle
from meshloop.trainer.kernels.cpu.tiles import INSTRUCTION_SETS
from meshloop.trainer.kernels.grouped_matmul import mix_experts
from meshloop.trainer.kernels.masks import AttentionMask
from meshloop.trainer.kernels.matmul import add_product, linear, matmul
from meshloop.trainer.kernels.norm import norm
from meshloop.trainer.kernels.page_store import Store
from meshloop.trainer.kernels.paged_attention import Placement, paged_attention
from meshloop.trainer.kernels.quantized import ScaledMatrix
from meshloop.trainer.kernels.rotary import rotate
from meshloop.trainer.kernels.token_logprobs import cross_entropy

pytestmark = pytest.mark.skipif(not target.current().instruction_set, reason="no kernels here")


def seeds(quick):
    more = (pytest.param(seed, marks=pytest.mark.extended) for seed in range(quick, 4 * quick))
    return pytest.mark.parametrize("seed", [*range(quick), *more])


def sizes(seed, *largest):
    """As often small as large."""
    chance = np.random.default_rng([seed, *largest])
    return [round(most ** chance.random() ** 0.5) for most in largest]


@seeds(6)
def test_products(seed):
    rows, columns, depth = sizes(seed, 700, 1300, 1200)
    dtype, x, matrix = (
        ("float32", "bfloat16")[seed % 2],
        normal(rows, depth),
        normal(columns, depth),
    )
    assert_as_the_reference(lambda *a: linear(*a, dtype), x, matrix, tolerance=1e-5)


@seeds(2)
def test_batched_products_and_those_that_add_to_an_array(seed):
    count, rows, columns, depth = sizes(seed, 5, 100, 100, 600)
    dtype, onto = ("float32", "bfloat16")[seed % 2], normal(count, rows, columns)
    x, y = normal(count, depth, rows), normal(count, depth, columns, seed=1).astype(dtype)

    def both(x, y):
        spec = "bki,bkj->bij"
        return matmul(spec, x, y, dtype), add_product(jnp.asarray(onto), spec, x, y, dtype)

    assert_as_the_reference(both, x, y, tolerance=1e-5, gradients=False)


@seeds(2)
@pytest.mark.parametrize(
    ("held", "dtype"),
    [("float32",) * 2, ("bfloat16", "float32"), ("bfloat16",) * 2, ("int8", "float32")],
)
def test_packed_weights(held, dtype, seed):
    rows, columns, depth = sizes(seed + len(held + dtype), 300, 1300, 1800)
    chosen = np.random.default_rng(seed).integers(columns, size=(2, 3))

    def uses(x, matrix):
        pair = [tuning.packed(each, held, dtype) for each in (x, matrix)]
        matrix = Bundle.of(pair).opened()[1]
        return linear(x, matrix, dtype), matrix[chosen], matrix.astype(jnp.float32)

    inputs, tolerance = (
        (normal(rows, depth), normal(columns, depth)),
        1e-4 if held == "int8" else 1e-5,
    )
    assert_as_the_reference(uses, *inputs, tolerance=tolerance, gradients=False)


def test_int8_sums_neither_overflow_nor_lose_a_nan():
    x = np.ones((3, 5000), np.float32)
    matrix = ScaledMatrix.of(x)
    x[1, 7], x[2] = np.nan, 0
    for instruction_set in INSTRUCTION_SETS:
        with guarded(instruction_set):
            found = linear(x, tuning.packed(matrix, "int8", "float32"), "float32")
        np.testing.assert_allclose(found[:, 0], [5000, np.nan, 0], rtol=1e-6)


@seeds(6)
def test_attention(seed):
    rows, length, kv_heads, group, size, width, window = sizes(seed, 2, 600, 2, 4, 130, 130, 300)
    segments = np.sort(np.random.default_rng(seed).integers(0, 4, (rows, length))) % 3
    causal, dtype = seed % 5 != 4, "bfloat16" if seed % 3 == 2 else "float32"
    mask = AttentionMask(
        segments if seed % 2 else None, window if causal and seed % 4 < 2 else None, causal
    )
    assert_as_the_reference(
        lambda *qkv: attention(*qkv, mask, size**-0.5, dtype),
        normal(rows, length, kv_heads * group, size),
        normal(rows, length, kv_heads, size, seed=1),
        normal(rows, length, kv_heads, width, seed=2),
        tolerance=2e-5 if dtype == "float32" else 0.03,
    )


@pytest.mark.parametrize("softcap", [0.05, 50.0])
def test_attention_with_sinks_and_a_soft_cap(softcap):
    """The rows span two blocks of keys, in which a sink counts once."""
    mask = AttentionMask(np.arange(300)[None] // 280, softcap=softcap)
    assert_as_the_reference(
        lambda sinks, *qkv: attention(*qkv, mask._replace(sinks=sinks), 1.0, "float32"),
        3 * normal(4),
        *(normal(1, 300, heads, 20, seed=n) for n, heads in enumerate((4, 2, 2))),
        tolerance=2e-5,
    )


@pytest.mark.parametrize("causal", [True, False])
def test_attention_with_a_position_bias(causal):
    """The table is shorter than the rows, so the farthest distances share its ends."""
    mask = AttentionMask(np.arange(300)[None] // np.array([[280], [70]]), causal=causal)
    assert_as_the_reference(
        lambda bias, *qkv: attention(*qkv, mask._replace(bias=bias), 0.3, "float32"),
        2 * normal(4, 399),
        *(normal(2, 300, heads, 20, seed=n) for n, heads in enumerate((4, 2, 2))),
        tolerance=2e-5,
    )


def pages(seed, kind, *shape):
    heads, count, page_size, size = shape
    scales = jnp.full((heads, 1, 1, size), 0.03) + 0.002 * normal(heads, 1, 1, size)
    places = np.indices((count, page_size))
    return Store.empty(shape, kind, scales).write(*places, normal(*shape, seed=seed))


@seeds(2)
@pytest.mark.parametrize("kind", ["float32", "bfloat16", "int8", "int8_static"])
def test_paged_attention(kind, seed):
    seed += 10 * len(kind)
    rows, length, kv_heads, group, size, width, page_size = sizes(seed, 6, 40, 3, 4, 130, 130, 70)
    chance, length, each = np.random.default_rng(seed), length if seed % 2 else 1, 600 // page_size
    starts = chance.integers(each * page_size - length, size=rows, dtype=np.int32)
    lengths = np.int32([length, *chance.integers(length + 1, size=rows - 1)])
    table = chance.integers(20, size=(rows, 1, each), dtype=np.int32)
    placement = Placement(*map(jnp.asarray, (starts, lengths, table)), page_size)
    stores = [pages(n, kind, kv_heads, 20, page_size, x) for n, x in enumerate((size, width))]
    extras = {"sinks": 3 * normal(kv_heads * group), "softcap": 2.0}
    extras["bias"] = normal(kv_heads * group, 2 * each * page_size - 1)
    mask, real = (
        AttentionMask(window=(None, 5, 300)[seed % 3], **extras if kind == "float32" else {}),
        np.arange(length) < lengths[:, None],
    )

    def run(query, *stores):
        return paged_attention(query, *stores, placement, mask, size**-0.5, "float32")[real]

    query = normal(rows, length, kv_heads * group, size)
    assert_as_the_reference(run, query, *stores, tolerance=2e-5, gradients=False)


def test_no_page_table_or_length_leads_outside_the_pool():
    extremes = np.int32([-(2**31), -1, 0, 3, 31, 32, 10**6, 2**31 - 1])
    starts, lengths = (x.ravel() for x in np.meshgrid(extremes, extremes))
    table = np.random.default_rng(0).choice(extremes, (len(starts), 1, 4))
    placement, store = Placement(starts, lengths, table, 8), pages(0, "int8", 2, 3, 8, 5)
    with guarded(target.current().instruction_set):
        query = normal(len(starts), 3, 2, 5)
        found = paged_attention(query, store, store, placement, AttentionMask(), 1.0, "float32")
    assert np.isfinite(found).all()


@seeds(3)
def test_experts(seed):
    tokens, count, width, hidden = sizes(seed, 400, 12, 100, 300)
    picked = np.argsort(normal(1, tokens, count + 2) + np.arange(count + 2), axis=-1)[..., -2:]
    weights = {
        "up": normal(count + 2, hidden, width) / 9,
        "down": normal(count + 2, width, hidden, seed=1),
    }

    def mix(weights, x, gates):
        def expert(through, x, gate):
            return through("down", jnp.tanh(through("up", x)) * gate)

        return mix_experts(expert, weights, dict.fromkeys(weights, ()), x, picked, gates, "float32")

    def mix_packed(weights, *inputs):
        return mix({n: tuning.packed(x, "int8", "float32") for n, x in weights.items()}, *inputs)

    inputs = weights, normal(1, tokens, width), normal(1, tokens, 2)
    assert_as_the_reference(mix, *inputs, tolerance=2e-5)
    assert_as_the_reference(mix_packed, *inputs, tolerance=2e-4, gradients=False)


@seeds(4)
def test_norms(seed):
    rows, width = sizes(seed, 300, 700)
    inputs = normal(rows, width) + 3, normal(width), normal(width, seed=1) if seed % 4 < 2 else None
    assert_as_the_reference(lambda *x: norm(*x, bool(seed % 2), 1e-5), *inputs, tolerance=2e-5)


@seeds(2)
def test_rotations(seed):
    rows, length, heads, half = sizes(seed, 4, 100, 9, 70)
    tables = (normal(rows if seed % 2 else 1, length, 1, half, seed=n) for n in range(2))
    x = normal(rows, length, heads, 2 * half)
    assert_as_the_reference(rotate, x, tuple(tables), tolerance=2e-6)


@seeds(4)
def test_activations(seed):
    shape, name = sizes(seed, 50, 1000), ("silu", "gelu_tanh")[seed % 2]
    x = normal(*shape) * np.exp(2 * normal(*shape, seed=1))
    factor = normal(*shape, seed=2) if seed % 4 < 2 else None
    with guarded(target.current().instruction_set):
        ours = activate(name, x)
    exact = {"silu": jax.nn.silu, "gelu_tanh": jax.nn.gelu}[name](x)
    np.testing.assert_allclose(ours, exact, rtol=1e-6, atol=1e-6)
    assert_as_the_reference(lambda *a: activate(name, *a), x, factor, tolerance=1e-5)


@pytest.mark.parametrize("size", [1, 4096, 50_001])
def test_untouched_zeros(size):
    with guarded(target.current().instruction_set):
        assert not untouched_zeros((size,), np.float32).any()


@seeds(3)
def test_the_loss(seed):
    rows, width = sizes(seed, 40, 3000)
    logits = 10 * normal(rows + 2, width)
    targets = np.random.default_rng(seed).integers(width, size=len(logits))
    targets[0], logits[1, -1] = logits[0].argmax(), np.nan
    inputs = logits, targets, normal(len(logits)) if seed % 3 else None

    def without_the_nans_accuracy(*inputs):
        losses, correct, gradient = cross_entropy(*inputs)
        return losses, correct.at[1].set(False), gradient

    assert_as_the_reference(without_the_nans_accuracy, *inputs, tolerance=1e-6, gradients=False)


@pytest.mark.parametrize("lengths", [[300, 0], [300, 41], [7, 0], [0, 0]])
def test_a_product_leaves_out_the_padding_after_the_last_token(lengths):
    chance, used = np.random.default_rng(0), sum(lengths)
    x, outer = chance.normal(size=(2, 2, 300, 40)).astype(np.float32)
    matrix, is_used = chance.normal(size=(40, 40)).astype(np.float32), np.arange(600) < used
    y, back = jax.vjp(lambda *own: linear(*own, "float32", lengths=jnp.array(lengths)), x, matrix)
    x, kept = (array * is_used.reshape(2, 300, 1) for array in (x, outer))
    expected = x @ matrix.T, kept @ matrix, np.einsum("bto,bti->oi", kept, x)
    for ours, theirs in zip((y, *back(outer)), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3)
