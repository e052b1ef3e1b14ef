"""Each hand-written forward or backward pass, against JAX's, Flax's or Optax's own."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from kernel_support import assert_same_with_gradients, normal
from meshloop.trainer.kernels import attention, grouped_matmul, target, token_logprobs
from meshloop.trainer.kernels.matmul import linear
from meshloop.trainer.kernels.quantized import ScaledMatrix, narrowed
from meshloop.trainer.layers.norm import Norm


@pytest.mark.parametrize(
    ("length", "window", "packed"),
    [(7, None, False), (300, None, True), (300, 50, True), (1100, None, True), (1100, 300, False)],
)
def test_blockwise_attention_equals_jaxs_dense_one(length, window, packed):
    segments = np.sort(np.random.default_rng(0).integers(0, 4, (2, length))) if packed else None
    assert_same_with_gradients(
        lambda *qkv: attention.reference(
            *qkv, attention.AttentionMask(segments, window), 8**-0.5, "float32"
        ),
        lambda *qkv: jax.nn.dot_product_attention(
            *qkv,
            mask=segments[:, None, :, None] == segments[:, None, None, :] if packed else None,
            is_causal=True,
            local_window_size=window and (window - 1, 0),
        ),
        normal(2, length, 4, 8),
        normal(2, length, 2, 8, seed=1),
        normal(2, length, 2, 8, seed=2),
    )


@pytest.mark.parametrize("chunk", [3, 4, 100])
@pytest.mark.parametrize("form", ["fused", "reference", "fused on a GPU"])
def test_chunked_cross_entropy_equals_optax(form, chunk, monkeypatch):
    if "GPU" in form:
        monkeypatch.setattr(target, "current", lambda: target.ANY_ACCELERATOR)
    monkeypatch.setattr(token_logprobs, "_chunk_length", lambda *_: chunk)
    targets = np.random.default_rng(0).integers(0, 50, (3, 11))
    weights = normal(3, 11) * (normal(3, 11, seed=1) > 0) * [[1], [0], [1]]
    weights = weights.astype(np.float32)
    hidden, table = normal(3, 11, 8), normal(50, 8)

    def plain(hidden, table):
        return optax.softmax_cross_entropy_with_integer_labels(hidden @ table.T, targets)

    def ours(hidden, table):
        if form != "reference":
            return token_logprobs.fused_token_scores(hidden, table, targets, weights, "float32")
        return token_logprobs.token_scores(lambda x: x @ table.T, 50, hidden, targets, weights)

    assert_same_with_gradients(
        lambda *x: ours(*x).total, lambda *x: (plain(*x) * weights).sum(), hidden, table
    )
    assert_same_with_gradients(
        lambda x: ours(x, table).total, lambda x: (plain(x, table) * weights).sum(), hidden
    )
    assert_same_with_gradients(
        lambda *x: ours(*x).losses.at[:, 0].set(0) + ours(*x).total,
        lambda *x: (plain(*x) * (weights != 0)).at[:, 0].set(0) + (plain(*x) * weights).sum(),
        hidden,
        table,
    )
    targets[:, ::2] = (hidden @ table.T).argmax(-1)[:, ::2]
    scores = jax.jit(ours)(hidden, table)
    np.testing.assert_allclose(scores.losses, plain(hidden, table) * (weights != 0), atol=1e-5)
    assert (scores.correct == (((hidden @ table.T).argmax(-1) == targets) & (weights != 0))).all()


@pytest.mark.parametrize(
    ("centered", "reference"),
    [(True, nn.LayerNorm(1e-5, use_bias=False)), (False, nn.RMSNorm(1e-5))],
)
def test_norms_equal_flax(centered, reference):
    assert_same_with_gradients(
        lambda x, scale: Norm(centered, 1e-5).apply({"params": {"scale": scale}}, x),
        lambda x, scale: reference.apply({"params": {"scale": scale}}, x),
        normal(3, 5, 16) + 1,
        normal(16),
    )


@pytest.mark.parametrize("rows", [1, 9])
def test_bfloat16_products_accumulate_in_float32(rows):
    x, matrix = (
        normal(*shape).astype(jnp.bfloat16).astype(np.float32) for shape in [(rows, 512), (8, 512)]
    )
    np.testing.assert_allclose(linear(x, matrix, "bfloat16"), x @ matrix.T, atol=1e-4)
    assert_same_with_gradients(
        lambda *a: linear(*a, "bfloat16"), lambda x, m: x @ m.T, x, matrix, tolerance=1e-2
    )


@pytest.mark.parametrize("rows", [1, 8, 20, 100])
def test_int8_weights_lose_nothing_to_an_outlier_activation(rows):
    x, matrix = normal(rows, 64), normal(16, 64)
    x[:, 0], matrix[:, 0], matrix[3] = 200, 0, 0
    quantized = ScaledMatrix.of(matrix)
    rounded = np.asarray(quantized.values * quantized.scale[:, None])
    assert np.abs(rounded - matrix).max() <= np.abs(matrix).max() / 250
    np.testing.assert_allclose(linear(x, quantized, "float32"), x @ rounded.T, atol=0.06)


def test_int8_sums_do_not_overflow_on_long_rows():
    ones = np.ones((2, 50_000), np.float32)
    np.testing.assert_allclose(linear(ones, ScaledMatrix.of(ones), "float32"), 50_000, rtol=3e-3)


@pytest.mark.parametrize("choices", ["even", "all on two"])
def test_experts_drop_no_token_and_equal_running_them_all(choices):
    picked = np.argsort(normal(2, 40, 5), axis=-1)[..., :2]
    if choices == "all on two":
        picked[:] = 1, 3

    def expert(through, x, gate):
        return jnp.tanh(through("w", x)) * gate

    def ours(stack, x, gates):
        return grouped_matmul.mix_experts(
            expert, {"w": stack}, {"w": ()}, x, picked, gates, "float32"
        )

    def plain(stack, x, gates):
        every = jnp.tanh(jnp.einsum("bti,eoi->bteo", x, stack))
        return jnp.einsum("bteo,btke,btk->bto", every, jax.nn.one_hot(picked, 5), gates)

    assert_same_with_gradients(ours, plain, normal(5, 8, 8), normal(2, 40, 8), normal(2, 40, 2))


def test_the_memory_of_long_attention_grows_with_the_length_not_its_square():
    def temporary_bytes(length):
        def total(x):
            return attention.attention(x, x, x, attention.AttentionMask(), 1.0, "float32").sum()

        shape = jax.ShapeDtypeStruct((1, length, 2, 8), np.float32)
        return jax.jit(jax.grad(total)).lower(shape).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(8192) < 2.2 * temporary_bytes(4096)


@pytest.mark.parametrize("length", [300, 1100])
def test_a_position_bias_equals_jaxs_dense_one(length):
    distance = np.arange(length)[:, None] - np.arange(length) + length - 1
    assert_same_with_gradients(
        lambda bias, *qkv: attention.reference(
            *qkv, attention.AttentionMask(bias=bias), 0.3, "float32"
        ),
        lambda bias, *qkv: jax.nn.dot_product_attention(
            *qkv, bias[None, :, distance], scale=0.3, is_causal=True
        ),
        normal(4, 2 * length - 1),
        normal(1, length, 4, 8),
        normal(1, length, 2, 8, seed=1),
        normal(1, length, 2, 8, seed=2),
    )


@pytest.mark.parametrize(
    ("dtype", "rows"), [("float32", 3), ("bfloat16", 3), ("int8", 3), ("int8", 20)]
)
def test_the_cpus_forms_of_linear_equal_the_reference(dtype, rows):
    x, matrix = normal(rows, 64), narrowed(jnp.asarray(normal(16, 64)), dtype)
    compute = "bfloat16" if dtype == "bfloat16" else "float32"
    run = jax.jit(linear, static_argnums=2)
    with target.use(target.ANY_ACCELERATOR):
        expected = run(x, matrix, compute)
    np.testing.assert_allclose(run(x, matrix, compute), expected, atol=3e-3)


def test_each_tokens_gradient_is_right_beside_a_frozen_table():
    chance = np.random.default_rng(0)
    hidden, table = (jnp.float32(chance.normal(size=shape)) for shape in ((2, 9, 8), (30, 8)))
    targets, shares = chance.integers(0, 30, (2, 9)), chance.normal(size=(2, 9))
    weights = np.float32(chance.integers(0, 3, (2, 9)))

    def fused(hidden):
        scores = token_logprobs.fused_token_scores(hidden, table, targets, weights, "float32")
        return (scores.losses * shares).sum() + 0.5 * scores.total

    def plain(hidden):
        losses = optax.softmax_cross_entropy_with_integer_labels(hidden @ table.T, targets)
        return (losses * (shares * (weights != 0) + 0.5 * weights)).sum()

    np.testing.assert_allclose(jax.grad(fused)(hidden), jax.grad(plain)(hidden), atol=1e-4)
