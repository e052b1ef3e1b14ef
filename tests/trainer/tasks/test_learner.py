import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from meshloop.trainer.tasks import muon

from meshloop import Learner, UserError


def test_adamw_equals_optax_with_the_same_schedule():
    learner = Learner(learning_rate=0.1, num_steps=8, warmup_steps=2, weight_decay=0.1)
    decayed = {"a.kernel": True, "a.bias": False}
    reference = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(learner.rate_at, 0.9, 0.99, weight_decay=0.1, mask=decayed),
    )
    ours = theirs = {"a.kernel": jnp.ones((3, 2)), "a.bias": jnp.ones(2)}
    our_state, their_state = learner.init(ours), reference.init(theirs)
    for step in range(8):
        gradients = jax.tree.map(lambda x, step=step: jnp.sin(x * step + 1), ours)
        ours, our_state, _ = learner.update(jnp.int32(step), ours, gradients, our_state)
        updates, their_state = reference.update(gradients, their_state, theirs)
        theirs = optax.apply_updates(theirs, updates)
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-5)


@pytest.mark.parametrize(
    ("schedule", "midway"), [("cosine", 0.55), ("linear", 0.55), ("wsd", 1), ("constant", 1)]
)
def test_schedules(schedule, midway):
    learner = Learner(learning_rate=1.0, num_steps=109, warmup_steps=9, schedule=schedule)
    rates = [float(learner.rate_at(jnp.int32(step))) for step in (0, 9, 59, 109)]
    assert rates == pytest.approx([0.1, 1, midway, 1 if schedule == "constant" else 0.1])


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "adafactor", "sgd"])
def test_every_optimizer_descends(optimizer):
    learner = Learner(learning_rate=0.1, num_steps=150, optimizer=optimizer, final_lr_fraction=0)
    goal = {"w.kernel": jax.random.normal(jax.random.key(0), (8, 4)) / 2, "w.bias": jnp.ones(4)}
    params = jax.tree.map(jnp.zeros_like, goal)
    state, update = learner.init(params), jax.jit(learner.update)
    for step in range(150):
        params, state, norm = update(step, params, optax.tree.sub(params, goal), state)
    assert norm < 0.1


def test_freezing_by_pattern():
    names = ["embedding", "layer_0.mlp.up.kernel", "layer_1.mlp.up.kernel"]
    assert (
        Learner(learning_rate=1, num_steps=1, freeze=["^embed", "layer_0"]).trainable(names)
        == names[2:]
    )
    for pattern, complaint in [
        ("layer_9", "matches no weight"),
        (".", "no weight to train"),
        ("(", "regular"),
    ]:
        with pytest.raises(UserError, match=complaint):
            Learner(learning_rate=1, num_steps=1, freeze=[pattern]).trainable(names)


def test_muon_equals_optaxs_on_tall_wide_and_stacked_matrices():
    generator = np.random.default_rng(0)
    shapes = {"tall": (12, 4), "wide": (4, 12), "stack": (3, 12, 4)}
    gradients = {name: jnp.float32(generator.normal(size=shape)) for name, shape in shapes.items()}
    ours = muon.scale_by_muon(0.9)
    axes = dict.fromkeys(shapes, optax.contrib.MuonDimensionNumbers(-2, -1))
    theirs = optax.contrib.scale_by_muon(weight_dimension_numbers=axes)
    found, expected = (
        jax.jit(each.update)(gradients, each.init(gradients))[0] for each in (ours, theirs)
    )
    for name in shapes:
        np.testing.assert_allclose(found[name], expected[name] * 0.2 * 12**0.5, atol=1e-4)
