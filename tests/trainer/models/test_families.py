"""What the families do in decoding and in the loss, against their own plain forward pass, and what
their configs may not say. hub/test_families.py compares that pass with Transformers."""

import jax
import numpy as np
import pytest
from family_support import CONFIGS, ORIGINAL, YARN, random_family_decoder, write_config
from hub_support import write_model
from meshloop.configs import hf
from meshloop.trainer.core.axes import AXES
from meshloop.trainer.inference.batches import Batcher, Span
from meshloop.trainer.inference.generator import TextGenerator
from meshloop.trainer.inference.settings import EngineSettings, Sampling
from meshloop.trainer.kernels import target
from meshloop.trainer.kernels.page_store import Store
from meshloop.trainer.models.families import table
from support import logits_of
from text_support import BYTES, byte_tokenizer

import meshloop
from meshloop import Engine, UserError

SLOW = pytest.mark.extended
MESH = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape([1] * len(AXES)), AXES)
TOKENS = np.random.default_rng(0).integers(0, 256, 64).tolist()


class Decoding:
    def __init__(self, name, config=None, changes=None, **knobs):
        self.model, params = random_family_decoder(CONFIGS[name] | (changes or {}), **config or {})
        self.params = jax.device_put(params, jax.NamedSharding(MESH, jax.P()))
        settings = EngineSettings(**{"decode_slots": 4, "page_size": 4} | knobs)
        self.engine = Engine(self.model, self.params, MESH, settings, 256, TOKENS)
        self.generator = TextGenerator([self.engine], BYTES, Sampling(eos_ids=[]), seed=0)
        [self.scheduler] = self.generator.schedulers

        def plain(tokens):  # The padding is a segment apart.
            logits = logits_of(
                self.model, self.params, abs(tokens), None, np.int32(1) * (tokens >= 0)
            )
            return jax.nn.log_softmax(logits[0])

        self._plain = jax.jit(plain)

    def generate(self, prompts, **settings):
        settings = {"max_new_tokens": 10, "logprobs": True} | settings
        return list(self.generator.run(enumerate({"prompt": x, **settings} for x in prompts)))

    def check(self, prompts, tolerance=2e-4, **settings):
        """Each step against a whole pass over the tokens so far."""
        for prompt, row in zip(prompts, self.generate(prompts, **settings), strict=True):
            tokens, expected = list(prompt), []
            for token in row["tokens"]:
                padded = np.int32([tokens + [-1] * (100 - len(tokens))])
                expected.append(np.asarray(self._plain(padded))[len(tokens) - 1, token])
                tokens.append(token)
            assert expected
            np.testing.assert_allclose(row["logprobs"], expected, atol=tolerance)


@SLOW
def test_longrope_steps_equal_uncached_passes_and_short_requests_share_no_page_with_long():
    decoding = Decoding("phi3", speculative_tokens=3)
    decoding.check([TOKENS[:40]])
    decoding.check([TOKENS[:12]])
    assert not decoding.scheduler.statistics.reused
    decoding.check([TOKENS[:20], TOKENS[:50], TOKENS[:ORIGINAL], [1, 2, 3] * 7])
    assert decoding.scheduler.statistics.reused


@pytest.mark.parametrize("weight_dtype", ["auto", pytest.param("bfloat16", marks=SLOW)])
def test_latent_attention_decodes_with_its_adapter_from_a_small_cache(weight_dtype):
    """In float32 the engine merges the adapter. Otherwise it stays apart."""
    lora = {"lora_rank": 2, "lora_alpha": 12.0, "lora_targets": ["key_value_up"]}
    one_dense_layer = {"num_hidden_layers": 1}
    decoding = Decoding("deepseek_v3", lora, one_dense_layer, weight_dtype=weight_dtype)
    decoding.check([TOKENS[:3], TOKENS[:37]], 2e-4 if weight_dtype == "auto" else 0.05)
    assert decoding.engine.page_bytes == 4 * 4 * (20 + 12)


def test_folded_matrices_apply_an_adapter_that_is_not_merged():
    lora = {"lora_rank": 2, "lora_alpha": 12.0, "lora_targets": ["key_value_up"]}
    model, params = random_family_decoder(CONFIGS["deepseek_v3"] | {"num_hidden_layers": 1}, **lora)
    tokens, placement = Batcher(16, 16, 1).arrays([Span(TOKENS[:16], 0, [0])], 1, 16)
    cache = [{"attention": {"keys": Store(np.full((1, 1, 16, 32), np.nan, np.float32))}}]
    placement = placement.replace(lengths=np.int32([11]))  # The rest of the page stays NaN.
    with target.use(target.current().portable()):
        found, _ = jax.jit(model.extend)(model.split_params(params), cache, tokens, placement, None)
        expected = jax.jit(model.apply)({"params": params}, tokens)
    np.testing.assert_allclose(found[:, :11], expected[:, :11], atol=2e-5)


@pytest.mark.parametrize(
    ("name", "knobs"),
    [
        ("gemma2", {"speculative_tokens": 2}),
        pytest.param("gpt_oss", {"kv_cache_dtype": "int8_static"}, marks=SLOW),
    ],
)
def test_a_windows_old_pages_are_freed_under_preemption_beams_and_the_prefix_cache(name, knobs):
    decoding = Decoding(name, num_pages=24, **knobs)
    tolerance = 1.0 if "kv_cache_dtype" in knobs else 2e-4
    prompts = [TOKENS[:50], TOKENS[:50], TOKENS[::-1][:21], [4, 5, 6] * 4]
    decoding.check(prompts, tolerance, max_new_tokens=30)
    statistics, [pool] = decoding.scheduler.statistics, decoding.scheduler.window_pools.values()
    assert statistics.preemptions and statistics.reused and not pool.holders
    before = statistics.prefilled
    decoding.check([TOKENS[5:35]], tolerance, num_beams=3)
    assert statistics.prefilled - before == 29


@SLOW
def test_with_a_window_in_every_layer_a_sequence_may_be_longer_than_the_pool():
    decoding = Decoding("mistral_mixed", changes={"layer_types": None}, num_pages=5)
    decoding.check([TOKENS, TOKENS[:9]], max_new_tokens=30)
    assert sum(x.nbytes for x in jax.tree.leaves(decoding.scheduler.state.pools)) == 5 * 4 * 512
    with pytest.raises(UserError, match="Page 5 is outside the pool for a window of 9"):
        decoding.engine.prefill(decoding.scheduler.state, [Span([1], 0, [5])])


@SLOW
@pytest.mark.parametrize("name", ["gemma2", "gpt_oss", "deepseek_v3"])
def test_the_portable_kernels_decode_too(name):
    with target.use(target.current().portable()):
        Decoding(name).check([TOKENS[:3], TOKENS[:37]])


def test_the_final_soft_cap_is_in_the_loss_and_in_scores():
    model, params = random_family_decoder(
        CONFIGS["gemma2"] | {"num_hidden_layers": 1, "layer_types": None}
    )
    inputs, targets = np.int32([TOKENS[:8]]), np.int32([TOKENS[1:9]])
    batch = {"inputs": inputs, "targets": targets, "weights": np.ones((1, 8), np.float32)}

    def results(m):
        predictions = m.compute_predictions(batch)
        loss = m.compute_loss(predictions, batch)[0]["loss"][0]
        return predictions["hidden"], loss, m.score(batch)["token_logprobs"]

    hidden, loss, scores = jax.jit(lambda: model.apply({"params": params}, method=results))()
    logits = 2 * np.tanh(np.asarray(hidden[0]) @ params["embedding"].T / 2)
    expected = logits[range(8), targets[0]] - np.log(np.exp(logits).sum(-1))
    np.testing.assert_allclose([-loss, *scores[0]], [expected.sum(), *expected], rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "change", "complaint"),
    [
        ("olmo2", {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}}, "partial_rotary"),
        ("gpt_neox_serial", {"rotary_pct": 0.2}, "partial_rotary_factor to 0.2"),
        ("llama_longrope", {"head_dim": 32}, "16 of short_factor"),
        ("smollm3", {"layer_types": ["chunked_attention"] * 3}, "layer_types to 'chunked"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gpt_oss", {"hidden_act": "gelu"}, "hidden_act"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek_v3", {"n_group": 5}, "n_group=5"),
        ("deepseek_v3", {"num_key_value_heads": 2}, "num_key_value_heads"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(name, change, complaint):
    with pytest.raises(UserError, match=complaint):
        table.architecture_of(table.resolve(CONFIGS[name] | change))


def test_a_routers_choice_bias_is_frozen():
    experiment = hf.Finetune(pretrained=write_config(CONFIGS["deepseek_v3"]), freeze="norm")
    assert experiment.task().learner.freeze == ["norm", r"\.choice_bias$"]


def test_latent_attention_refuses_a_prefix():
    with pytest.raises(UserError, match="prefix_length"):
        random_family_decoder(CONFIGS["deepseek_v3"], prefix_length=2)


def test_a_special_token_without_a_row_is_read_as_text():
    """Gemma 3's text models have a tokenizer with one more token, for images."""
    model = write_model(tokenizer=byte_tokenizer(None, special=["<image>"]), vocab_size=257)
    tokenizer = meshloop.Predictor("hf.Pretrained", pretrained=model).generator.tokenizer
    assert tokenizer.vocab_size == 257 and len(tokenizer.encode("<image>")) == 7
    model = write_model("other", byte_tokenizer(None, special=(), added=["word"]), vocab_size=257)
    with pytest.raises(UserError, match="do not match"):
        meshloop.Predictor("hf.Pretrained", pretrained=model)
