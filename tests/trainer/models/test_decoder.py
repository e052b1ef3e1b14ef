import dataclasses
import math

import fiddle as fdl
import jax
import numpy as np
import pytest
from meshloop.configs import lm
from meshloop.trainer.core import trees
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
    for changes in ({"scan_layers": True, "remat": "dots"}, {"remat": "full"}):
        for name, gradient in gradients(**changes).items():
            np.testing.assert_allclose(gradient, plain[name], atol=1e-4 * np.abs(plain[name]).max())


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
