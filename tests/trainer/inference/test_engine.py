"""Decoding through the paged cache, against the plain forward pass."""

import functools
import json
import queue
import weakref

import jax
import numpy as np
import pytest
from meshloop.trainer.core.axes import AXES
from meshloop.trainer.inference import capacity
from meshloop.trainer.inference.generator import TextGenerator
from meshloop.trainer.inference.settings import EngineSettings, Sampling
from meshloop.trainer.kernels import target
from meshloop.trainer.serving.worker import Order, Worker
from support import logits_of, random_decoder
from text_support import BYTES

from meshloop import Engine

MESH = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape([1] * len(AXES)), AXES)
_STEM = np.random.default_rng(0).integers(0, 256, 130).tolist()
PROMPTS = [_STEM[:n] for n in (1, 2, 16, 17, 70, 70, 130)] + [[5, 6, 7] * 9, _STEM[::-1][:33]]
NEW = 12
VARIANTS = {
    "window and prefix": {"sliding_window": 20, "config": {"prefix_length": 3}},
    "experts": {"num_experts": 4, "num_layers": 1},
}


@functools.cache
def decoder(kind):
    model, params = random_decoder("gpt2" if kind == "gpt2" else "llama", **VARIANTS.get(kind, {}))
    return model, jax.device_put(params, jax.NamedSharding(MESH, jax.P()))


def generator_for(kind="llama", **knobs):
    settings = EngineSettings(**{"decode_slots": 4} | knobs)
    made = Engine(*decoder(kind), MESH, settings, BYTES.vocab_size, calibration_tokens=_STEM * 3)
    return TextGenerator([made], BYTES, Sampling(max_new_tokens=NEW, ignore_eos=True), seed=0)


def generate(generator, prompts=PROMPTS, **settings):
    return list(generator.run(enumerate({"prompt": prompt, **settings} for prompt in prompts)))


def tokens_of(results):
    return [result["tokens"] for result in results]


@functools.cache
def _forward(kind):
    return jax.jit(lambda tokens: jax.nn.log_softmax(logits_of(*decoder(kind), tokens))[0])


def plain_logprobs(kind, tokens):
    return np.asarray(_forward(kind)(np.pad([tokens], ((0, 0), (0, 160 - len(tokens))))))[
        : len(tokens)
    ]


def assert_greedy(kind, results):
    for prompt, result in zip(PROMPTS, results, strict=True):
        logprobs = plain_logprobs(kind, prompt + result["tokens"])[len(prompt) - 1 : -1]
        assert result["tokens"] == logprobs[:, :257].argmax(-1).tolist() and len(logprobs) == NEW


@pytest.mark.parametrize(
    "kind", ["gpt2", "llama", *(pytest.param(k, marks=pytest.mark.extended) for k in VARIANTS)]
)
def test_greedy_tokens_and_log_probabilities_equal_the_full_forward_pass(kind):
    results = generate(generator_for(kind), logprobs=True, prompt_logprobs=True)
    assert_greedy(kind, results)
    for prompt, result in zip(PROMPTS, results, strict=True):
        tokens = prompt + result["tokens"]
        expected = plain_logprobs(kind, tokens)[np.arange(len(tokens) - 1), tokens[1:]]
        np.testing.assert_allclose(
            result["prompt_logprobs"][1:] + result["logprobs"], expected, atol=2e-4
        )


@pytest.mark.parametrize("page_size", [3, 40])
@pytest.mark.extended
def test_other_page_sizes_change_nothing(page_size):
    kind = "window and prefix"
    assert_greedy(kind, generate(generator_for(kind, page_size=page_size, decode_slots=1)))


def test_a_request_that_is_not_finite_is_refused_and_spoils_no_later_one():
    model, params = decoder("llama")
    spoilt = params | {"embedding": params["embedding"].at[256].set(np.nan)}
    made = Engine(model, spoilt, MESH, EngineSettings(decode_slots=4, prefix_cache=False), 257)
    generator = TextGenerator([made], BYTES, Sampling(max_new_tokens=NEW, ignore_eos=True), seed=0)
    for result in generate(generator, [[256] * 140] * 4):
        assert "not finite" in result["error"]
    settings = {"banned_tokens": [256], "logprobs": True}
    clean = generate(generator_for(prefix_cache=False), **settings)
    assert generate(generator, **settings) == clean


def test_a_step_copies_neither_pages_nor_int8_weights():
    """What makes decoding fast on the CPU, which a new XLA could undo without a word."""
    model, params = random_decoder(num_layers=1, head_dim=64, num_heads=16, model_dim=1024)
    made = Engine(model, params, MESH, EngineSettings(decode_slots=8, weight_dtype="int8"))
    inputs = made.params, made.init_decode_state().pools, *made._batcher.arrays([], 8, 1), None
    compiled = made._runner.forward.lower(*inputs).compile()
    gathered_keys = 8 * 16 * 64 * 64 * 4
    assert compiled.memory_analysis().temp_size_in_bytes < gathered_keys / 2


def test_seeded_samples_do_not_depend_on_slots_neighbours_prefixes_preemption_or_guesses():
    settings = {
        "temperature": 0.7,
        "top_p": 0.9,
        "presence_penalty": -3.0,
        "seed": 7,
        "max_new_tokens": 25,
    }
    roomy = generator_for()
    expected = tokens_of(generate(roomy, **settings))
    cold = roomy.schedulers[0].statistics.prefilled
    assert tokens_of(generate(roomy, PROMPTS[::-1], **settings)) == expected[::-1]
    assert roomy.schedulers[0].statistics.prefilled == cold
    assert [generate(roomy, [prompt], **settings)[0]["tokens"] for prompt in PROMPTS] == expected
    assert tokens_of(generate(roomy, **settings | {"seed": 8})) != expected

    starved = generator_for(num_pages=10, speculative_tokens=1, decode_slots=4)
    assert tokens_of(generate(starved, **settings)) == expected
    long = {"prompts": [[1], [2], [3], [4]], **settings, "max_new_tokens": 90}
    assert tokens_of(generate(starved, **long)) == tokens_of(generate(roomy, **long))
    statistics = starved.schedulers[0].statistics
    assert statistics.preemptions and statistics.draft_tokens_accepted


@pytest.mark.extended
def test_an_accelerators_forms_give_the_same_tokens(monkeypatch):
    monkeypatch.setattr(target.Target, "of", lambda device: target.ANY_ACCELERATOR)
    kind = "window and prefix"
    assert_greedy(kind, generate(generator_for(kind, decode_context=159, decode_slots=1)))


def test_a_growing_pool_changes_nothing(monkeypatch):
    monkeypatch.setattr(capacity, "_FIRST_CPU_POOL_BYTES", 1)
    generator = generator_for(decode_slots=1)
    assert_greedy("llama", generate(generator))
    assert generator.schedulers[0].state.pools[0]["attention"]["keys"].num_pages > 1


def test_samples_of_a_prompt_share_its_prefill():
    generator = generator_for()
    [result] = generate(generator, [PROMPTS[4]], num_samples=4, temperature=1.0)
    assert len({tuple(sample["tokens"]) for sample in result["samples"]}) == 4
    assert generator.schedulers[0].statistics.prefilled == len(PROMPTS[4]) - 1


def test_endings():
    generator = generator_for()
    [free] = tokens_of(generate(generator, [PROMPTS[3]], banned_tokens=list(range(128, 257))))
    common = {"prompts": [PROMPTS[3]], "banned_tokens": list(range(128, 257)), "ignore_eos": False}
    end = free.index(free[5])
    [stopped] = generate(generator, eos_ids=[200, free[5]], **common)
    assert stopped == {
        "text": bytes(free[:end]).decode(),
        "tokens": free[: end + 1],
        "finish_reason": "stop",
    }
    [delayed] = tokens_of(generate(generator, eos_ids=[free[5]], min_new_tokens=end + 2, **common))
    assert delayed[:end] == free[:end] and len(delayed) > end + 2
    text = bytes(free).decode()
    [cut] = generate(generator, stop=text[4:7], **common)
    assert (cut["text"], cut["finish_reason"]) == (text.partition(text[4:7])[0], "stop")
    [full] = generate(generator, [PROMPTS[6]], max_new_tokens=100)
    assert (len(full["tokens"]), full["finish_reason"], full["context_full"]) == (
        30,
        "length",
        True,
    )


def test_beam_search_equals_a_plain_one_and_prefills_the_prompt_once():
    generator, prompt = generator_for(), PROMPTS[3]
    beams = [(0.0, [])]
    for _ in range(5):
        options = [
            (total + logprob, [*tokens, token])
            for total, tokens in beams
            for token, logprob in enumerate(plain_logprobs("llama", prompt + tokens)[-1, :257])
        ]
        beams = sorted(options, reverse=True)[:3]
    assert tokens_of(generate(generator, [prompt], num_beams=3, max_new_tokens=5)) == [beams[0][1]]
    assert generator.schedulers[0].statistics.prefilled == len(prompt) - 1


@pytest.mark.parametrize(
    "knobs",
    [
        {"kv_cache_dtype": "int8"},
        {"kv_cache_dtype": "int8_static"},
        {"kv_cache_dtype": "bfloat16"},
        {"weight_dtype": "int8"},
    ],
    ids=str,
)
def test_narrow_types_stay_close(knobs):
    [result] = generate(generator_for(**knobs), [_STEM[:65]], prompt_logprobs=True, logprobs=True)
    tokens = _STEM[:65] + result["tokens"]
    expected = plain_logprobs("llama", tokens)[np.arange(len(tokens) - 1), tokens[1:]]
    assert (
        1e-5 < np.abs(result["prompt_logprobs"][1:] + result["logprobs"] - expected).mean() < 0.06
    )


def test_the_int8_cache_takes_little_over_half_of_bfloat16():
    model, params = random_decoder(num_layers=1, head_dim=32)

    def size(dtype):
        made = Engine(model, params, MESH, EngineSettings(kv_cache_dtype=dtype, num_pages=8))
        total = sum(array.nbytes for array in jax.tree.leaves(made.init_decode_state().pools))
        assert total == 8 * made.page_bytes
        return total

    assert size("int8") <= 0.55 * size("bfloat16")


def test_input_is_read_only_as_slots_free_up():
    taken = []
    rows = ((taken.append(n) or n, {"prompt": [1], "max_new_tokens": 2}) for n in range(10**9))
    results = generator_for().run(rows)
    for _ in range(20):
        next(results)
    assert len(taken) <= 20 + 2 * 4


def test_a_schema_binds_its_own_row_alone_even_with_guesses():
    generator, schema = generator_for(speculative_tokens=1), {"enum": [["é", 1], {"a": None}]}
    rows = [{"prompt": prompt} for prompt in PROMPTS]
    rows += [
        {"prompt": "a", "json_schema": json.dumps(s), "max_new_tokens": 20}
        for s in (schema, {"not": {}})
    ]
    *free, bound, refused = generator.run(enumerate(rows))
    assert_greedy("llama", free)
    assert json.loads(bound["text"]) in schema["enum"] and bound["finish_reason"] == "stop"
    assert "schema cannot be followed" in refused["error"]


def test_the_servers_worker_keeps_only_the_narrowed_weights(monkeypatch):
    monkeypatch.setattr(Engine, "warm_up", lambda self, state: state)

    def source(params):
        made = Engine(decoder("llama")[0], params, MESH, EngineSettings(weight_dtype="int8"))
        return 0, TextGenerator([made], BYTES, Sampling(), seed=0)

    params = jax.tree.map(jax.numpy.copy, decoder("llama")[1])
    wide = weakref.ref(params["embedding"])
    worker = Worker(functools.partial(source, params), pytest.fail)
    del params
    is_kept = wide() is not None
    worker.close()
    assert not is_kept


def test_the_servers_worker_outlives_a_failed_step(monkeypatch):
    monkeypatch.setattr(Engine, "warm_up", lambda self, state: state)
    worker, replies = Worker(lambda: (0, generator_for()), pytest.fail), queue.Queue()
    worker.generator.schedulers[0].state = None
    for prompt in PROMPTS[:2]:
        worker.submit(
            Order(
                [worker.generator.prepare(0, {"prompt": prompt})],
                worker.generator.tokenizer,
                False,
                replies.put,
            )
        )
        [(_, record)] = replies.get(timeout=120)
        assert ("error" in record) == (prompt is PROMPTS[0])
    worker.close()
    assert record == generate(generator_for(), PROMPTS[1:2])[0]
