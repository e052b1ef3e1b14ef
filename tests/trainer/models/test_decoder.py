import dataclasses
import functools
import math

import fiddle as fdl
import jax
import numpy as np
import pytest
from meshloop.configs import lm
from meshloop.trainer.config.runtime import make_runtime
from meshloop.trainer.core import trees
from meshloop.trainer.job.session import Session
from meshloop.trainer.kernels import target
from meshloop.trainer.tasks.steps import train_step
from support import logits_of, random_decoder

TOKENS = np.random.default_rng(0).integers(0, 256, (2, 20))


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_nothing_attends_across_packed_documents_or_to_the_future(kind):
    model, params = random_decoder(kind)
    forward = jax.jit(lambda *inputs: logits_of(model, params, *inputs))
    positions = np.tile(np.r_[0:8, 0:12], (2, 1))
    segments = np.tile([1] * 8 + [2] * 12, (2, 1))
    packed = forward(TOKENS, positions, segments)
    altered = TOKENS.copy()
    altered[:, :8] = altered[:, -1] = 1
    np.testing.assert_array_equal(forward(altered, positions, segments)[:, 8:-1], packed[:, 8:-1])
    np.testing.assert_allclose(forward(TOKENS[:, 8:]), packed[:, 8:], atol=1e-4)


@pytest.mark.extended
def test_scanning_and_rematerializing_change_neither_weights_nor_gradients():
    model, params = random_decoder(config={"dropout": 0.2})
    batch = {
        "inputs": TOKENS,
        "targets": TOKENS[::-1],
        "weights": np.ones(TOKENS.shape, np.float32),
    }
    batch["row_keys"] = jax.random.split(jax.random.key(0), 2)

    def gradients(**changes):
        changed = model.clone(config=dataclasses.replace(model.config, **changes))

        def loss(m):
            return m.compute_loss(m.compute_predictions(batch), batch)[0]["loss"][0]

        return trees.flatten(
            jax.jit(jax.grad(lambda p: changed.apply({"params": p}, method=loss)))(params)
        )

    plain = gradients(scan_layers=False)
    assert all(np.abs(gradient).max() > 0 for gradient in plain.values())
    for changes in (
        {"scan_layers": True, "remat": "dots"},
        {"remat": "full"},
        {"remat": "elementwise"},
    ):
        for name, gradient in gradients(**changes).items():
            np.testing.assert_allclose(gradient, plain[name], atol=1e-4 * np.abs(plain[name]).max())


def compiled_step(seq_len, **knobs):
    experiment = lm.Synthetic(seq_len=seq_len, batch_size=jax.device_count(), **knobs)
    session = Session(experiment, make_runtime(), ())
    tokens = np.zeros((experiment.batch_size, seq_len), np.int32)
    batch = {"inputs": tokens, "targets": tokens, "weights": tokens + np.float32(1)}
    step = functools.partial(train_step, session.task, session.backend, 1)
    update = session.backend.compile_update(step, session.state_layout)
    lowered = update.lower(session.state_layout, batch | {"row_ids": tokens[:, 0]})
    return lowered.compile()


def temporary_bytes(seq_len, **knobs):
    return compiled_step(seq_len, **knobs).memory_analysis().temp_size_in_bytes


@pytest.mark.skipif(not target.current().instruction_set, reason="no kernels here")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_product_of_a_step_is_a_kernels(dtype):
    """One that fell back to XLA would be slower, and change no result."""
    text = compiled_step(256, num_layers=1, dtype=dtype).as_text()
    assert text.count('custom_call_target="meshloop.products.product"') > 20
    assert "meshloop.attention.attention_gradient" in text and " dot(" not in text


@pytest.mark.extended
def test_remat_saves_memory():
    plain, recomputed = (temporary_bytes(512, remat=remat) for remat in ("none", "full"))
    assert recomputed < 0.6 * plain


@pytest.mark.extended
def test_a_step_keeps_no_attention_weights_of_long_rows():
    heads, length = 4, 4096
    assert temporary_bytes(length, num_layers=1, num_heads=heads) < heads * length**2 * 4 / 2


@pytest.mark.parametrize(
    ("preset", "published"),
    [
        (lm.GPT2Small, 124_439_808),
        (lm.Llama1B, 1_235_814_400),
        (lm.Llama8B, 8_030_261_248),
        (lm.Llama70B, 70_553_706_496),
    ],
)
def test_presets_have_their_published_sizes(preset, published):
    task = fdl.build(preset(tokenizer=None).task())
    shapes = jax.eval_shape(task.init_params, jax.random.key(0), task.model.example_batch())
    assert sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(shapes)) == published
