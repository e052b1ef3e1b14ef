import jax
import numpy as np
import pytest
from meshloop.trainer.core.errors import UserError
from meshloop.trainer.inference import sampling
from meshloop.trainer.inference.settings import Sampling
from meshloop.trainer.kernels import target

DRAWS, VOCAB, REAL = 6000, 600, 590
LOGITS = np.random.default_rng(0).normal(size=VOCAB).astype(np.float32)
LOGITS[[3, 300, 520, 17, 595]] = 6, 5.5, 5, 4.5, 9
HISTORY = [300, 3, 3]


@pytest.fixture(scope="module", params=[True, False], ids=["row by row", "all rows together"])
def sample(request):
    def traced(*arguments):
        with target.use(target.current() if request.param else target.ANY_ACCELERATOR):
            return sampling.sample(*arguments)

    compiled = jax.jit(traced)

    def run(settings):
        slot = sampling.make_slot(settings, (0, 0), HISTORY, 1, 16, VOCAB, REAL)
        slots = jax.tree.map(lambda x: np.repeat(x[None], DRAWS, 0), slot)
        slots.key[:, 1] = np.arange(DRAWS)
        return jax.device_get(
            compiled(np.tile(LOGITS, (DRAWS, 1)), slots, np.arange(DRAWS), np.full(DRAWS, 2))
        )

    return run


def intended(s):
    """The distribution, by the textbook steps."""
    x = LOGITS.astype(np.float64)
    for token in set(HISTORY):
        x[token] = (
            x[token] / s.repetition_penalty if x[token] > 0 else x[token] * s.repetition_penalty
        )
        count = HISTORY[1:].count(token)
        x[token] -= count * s.frequency_penalty + (count > 0) * s.presence_penalty
    x[REAL:] = x[s.banned_tokens] = x[s.eos_ids if s.min_new_tokens > 2 else []] = -np.inf
    p = np.exp((x - x.max()) / s.temperature) if s.temperature else 1.0 * (x == x.max())
    order = np.argsort(-p)
    p[order[s.top_k or VOCAB :]] = 0
    before = np.cumsum(p[order]) - p[order]
    p[order[before >= (s.top_p or 2) * p.sum()]] = 0
    p[p < s.min_p * p.max()] = 0
    return p / p.sum()


@pytest.mark.parametrize(
    "knobs",
    [
        {"temperature": 0},
        {"temperature": 0, "frequency_penalty": 0.3},
        {"temperature": 1},
        {"temperature": 1e-6},
        {"temperature": 2, "top_k": 3},
        {"temperature": 1, "top_k": 10_000},
        {"temperature": 0.8, "top_p": 0.6},
        {"temperature": 1, "top_p": 1e-9},
        {"temperature": 1.5, "top_k": 20, "top_p": 0.8},
        {"temperature": 1, "min_p": 0.3},
        {
            "temperature": 0.7,
            "repetition_penalty": 1.2,
            "frequency_penalty": 0.2,
            "presence_penalty": 0.5,
        },
        {"temperature": 0.7, "banned_tokens": [3], "eos_ids": [300, 17], "min_new_tokens": 3},
        {"temperature": 0.7, "eos_ids": [300], "min_new_tokens": 2},
    ],
    ids=str,
)
def test_frequencies_match_the_intended_distribution(sample, knobs):
    settings = Sampling(**knobs)
    expected = intended(settings) * DRAWS
    counts = np.bincount(sample(settings).tokens, minlength=VOCAB)
    assert not counts[expected == 0].any()
    # Rare tokens are pooled by hundreds, so that every cell is about normal.
    cells = np.where(expected > 25, np.arange(VOCAB), VOCAB + np.arange(VOCAB) // 100)
    counts, expected = np.bincount(cells, counts), np.bincount(cells, expected)
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected) + 1).all()


def test_log_probabilities_are_the_models_own(sample):
    sampled = sample(Sampling(temperature=2, top_k=5, top_logprobs=3, repetition_penalty=2))
    logprobs = np.asarray(jax.nn.log_softmax(LOGITS))
    np.testing.assert_allclose(sampled.logprobs, logprobs[sampled.tokens], atol=1e-5)
    assert sampled.top_tokens[0, :3].tolist() == [3, 300, 520]
    np.testing.assert_allclose(sampled.top_logprobs[0, :3], logprobs[[3, 300, 520]], atol=1e-5)


def test_logprobs_as_sampled_needs_logprobs():
    Sampling(logprobs_as_sampled=True, logprobs=True).check_sampling(VOCAB)
    with pytest.raises(UserError, match="no effect without logprobs"):
        Sampling(logprobs_as_sampled=True).check_sampling(VOCAB)
