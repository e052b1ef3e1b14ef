"""An author's layers and overrides take effect in every mode, or are refused."""

import functools
import pathlib

import fiddle as fdl
import jax
import numpy as np
import optax
import own_layers
import pytest
from hub_support import write_model
from meshloop.configs import hf, vision
from meshloop.trainer.config.runtime import make_runtime
from meshloop.trainer.core import trees
from meshloop.trainer.core.errors import RunError
from meshloop.trainer.job.session import Session
from meshloop.trainer.kernels.quantized import ScaledMatrix
from meshloop.trainer.layers import stack
from own_layers import Mixed, with_decoder
from support import Tiny, arrays, logits_of, losses, metrics, write_lines

import meshloop
from meshloop import UserError

ONE = {"fsdp": 4}
TOKENS = np.random.default_rng(0).integers(0, 256, (2, 21))


@functools.cache
def built(experiment, **knobs):
    session = Session(experiment(**{"init_std": 0.3} | knobs), make_runtime(), ())
    return session.task.model, jax.device_get(session.complete({}))


def assert_decodes_as_its_forward_pass(predictor, model, params):
    prompt = TOKENS[0].tolist()
    settings = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True, "logprobs": True}
    [row] = predictor.generate([prompt], **settings)
    tokens = np.array([prompt + row["tokens"]])
    plain = jax.nn.log_softmax(jax.jit(functools.partial(logits_of, model))(params, tokens))
    plain = plain[0, len(prompt) - 1 : -1]
    assert row["tokens"] == plain.argmax(-1).tolist()
    np.testing.assert_allclose(row["logprobs"], plain.max(-1), atol=1e-4)


@pytest.fixture(scope="module")
def mixed_job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    meshloop.train_and_evaluate(Mixed(num_train_steps=3), folder)
    return folder


@pytest.mark.extended
@pytest.mark.parametrize(
    "knobs",
    [
        {"mesh": None, "microbatches": 2},
        {"mesh": {"fsdp": 2, "tensor": 2}, "scan_layers": True, "remat": "full"},
        {"mesh": {"stage": 2, "sequence": 2}},
    ],
    ids=["pmap", "scanned on a mesh", "pipeline"],
)
def test_own_layers_give_one_loss_curve_everywhere(mixed_job, knobs):
    meshloop.train_and_evaluate(Mixed(num_train_steps=3, **knobs), "job")
    assert losses("job") == pytest.approx(losses(mixed_job), abs=1e-4)
    sizes = [[row["input_size"] for row in metrics(job)] for job in ("job", mixed_job)]
    assert sizes[0] == pytest.approx(sizes[1], abs=1e-4)


def test_own_layers_decode_as_their_forward_pass(mixed_job):
    runner = meshloop.InferenceRunner(Mixed, mixed_job)
    predictor = meshloop.Predictor(Mixed, mixed_job, mesh={"fsdp": 2, "tensor": 2}, decode_slots=1)
    assert_decodes_as_its_forward_pass(predictor, runner.model, runner.params)
    with pytest.raises(UserError, match=r"No Hugging Face family.*block 0"):
        meshloop.export(Mixed, mixed_job, output_dir="out")


def test_own_linears_take_lora_and_int8():
    model, params = built(Mixed, lora_rank=2, num_layers=2)
    assert {"layer_0.mlp.side.lora_a", "layer_1.attention.q.lora_b"} <= trees.flatten(params).keys()
    narrow = model.convert(params["layer_0"], "int8", model.config.blocks[0])["mlp"]
    assert isinstance(narrow["side"]["kernel"], ScaledMatrix)
    assert narrow["Dense_0"]["kernel"].dtype == narrow["side"]["lora_a"].dtype == np.float32
    with pytest.raises(UserError, match=r"lora_targets 'sid'. Did you mean 'side'"):
        built(Mixed, lora_rank=2, lora_targets=("sid",))


def test_runs_of_a_pattern_are_found():
    assert list(stack._repeats("abababcddd", True)) == [(0, 2, 3), (6, 1, 1), (7, 1, 3)]
    assert stack.pipeline_pattern("abababab", 2) == "ab"
    with pytest.raises(UserError, match="same 2 kinds"):
        stack.pipeline_pattern("aabb", 2)


def test_a_checkpoint_that_no_longer_fits_is_named_and_left_alone(mixed_job):
    def files():
        return {p: p.stat().st_mtime_ns for p in (mixed_job / "checkpoints").rglob("*")}

    before = files()
    with pytest.raises(
        UserError, match=r"model lacks: layer_0\.attention\.slopes.*it lacks: layer_1"
    ):
        meshloop.train_and_evaluate(Tiny(num_layers=4), mixed_job, allow_config_change=True)
    assert files() == before


@pytest.mark.parametrize(
    ("kind", "knobs"),
    [
        (own_layers.OwnLogits, {}),
        (own_layers.OwnCall, {}),
        (meshloop.Decoder, {"logit_softcap": 1}),
    ],
)
def test_a_change_to_the_decoder_reaches_the_loss_and_decoding(kind, knobs):
    experiment = with_decoder(kind)
    model, params = built(experiment, **knobs)
    logits = logits_of(*built(Tiny), TOKENS[:, :-1])
    logits = np.tanh(logits) if knobs else 2 * logits
    expected = optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS[:, 1:])
    batch = {"inputs": TOKENS[:, :-1], "targets": TOKENS[:, 1:], "weights": np.ones((2, 20))}
    found, _ = jax.jit(meshloop.Task(model=model).forward)(params, batch)
    assert found["loss"][0] == pytest.approx(float(expected.sum()), rel=1e-5)

    meshloop.train_and_evaluate(experiment(num_train_steps=0, init_std=0.3, **knobs), "job")
    predictor = meshloop.Predictor(experiment, "job", mesh=ONE, decode_slots=1)
    assert_decodes_as_its_forward_pass(predictor, model, params)


def test_weights_of_either_sign_and_z_loss():
    model, params = built(Tiny, z_loss=0.1)
    weights = np.float32([[1] * 20, [-1] * 20])
    batch = {"inputs": TOKENS[:, :-1], "targets": TOKENS[:, 1:], "weights": weights}
    logits = logits_of(model, params, batch["inputs"])
    each = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
    for variant in (built(Tiny)[0], model):
        found, _ = jax.jit(meshloop.Task(model=variant).forward)(params, batch)
        assert found["loss"] == pytest.approx((float((each * weights).sum()), 40), abs=1e-3)
    expected = 0.1 * np.square(jax.nn.logsumexp(logits, axis=-1)).sum()
    assert found["auxiliary_loss"][0] == pytest.approx(expected, rel=1e-5)


def test_process_decode_out_has_the_last_word_and_rules_out_streams():
    experiment = with_decoder(own_layers.Shouts)
    meshloop.train_and_evaluate(experiment(num_train_steps=0), "job")
    predictor = meshloop.Predictor(experiment, "job", mesh=ONE, decode_slots=1)
    assert predictor.predict(["Hi"]) == ["Hi!"]
    with pytest.raises(UserError, match="cannot stream"):
        next(predictor.stream("Hi"))


def test_a_new_head_is_trained_beside_lora_and_so_is_train_also():
    data = write_lines("a.jsonl", [{"text": "the tide"}])
    knobs = {"pretrained": write_model(), "train_files": data, "lora_rank": 2, "seq_len": 8}
    experiment = with_decoder(own_layers.WithHead, hf.Finetune)
    knobs |= {"num_train_steps": 2, "save_interval_steps": 1, "train_also": "final_norm"}
    meshloop.train_and_evaluate(experiment(**knobs), "job")
    first, second = arrays("job", 1), arrays("job", 2)
    moved = {n for n in first if n.startswith("params.") and (first[n] != second[n]).any()}
    others = {name for name in moved if "lora" not in name}
    assert others == {"params.head.kernel", "params.head.bias", "params.final_norm.scale"}


def test_published_weights_that_a_layer_replaces_must_be_skipped():
    class Replaced(hf.Pretrained):
        def block(self, index):
            return fdl.copy_with(super().block(index), attention=fdl.Config(own_layers.Latent))

    with pytest.raises(UserError, match=r"layers lack: layer_0\.attention\.query"):
        meshloop.InferenceRunner(Replaced, pretrained=write_model())
    runner = meshloop.InferenceRunner(
        Replaced, pretrained="model", warm_start_skip=[r"attention\."]
    )
    assert set(runner.params["layer_0"]["attention"]) == set("qkvo")


@pytest.mark.parametrize(
    ("members", "knobs", "complaint"),
    [
        ({"mlp": own_layers.Narrow}, {}, r"Narrow, as mlp, returned \[1, 2, 1\]"),
        (
            {"attention": own_layers.Uncached},
            {},
            "Uncached, the attention of block 0, caches nothing",
        ),
        ({"feed_forward": own_layers.Narrow}, {}, "feed_forward has no effect"),
        ({"learning_rate_scheduler": lambda self: 1}, {}, "Did you mean 'learning_rate_schedule'"),
        ({"gradient_transformation": lambda self, s: optax.sgd(s)}, {"beta1": 0.5}, "beta1 has no"),
        ({"gradient_transformation": lambda self, s: optax.scale_by_adam()}, {}, "raise the loss"),
        ({"hooks": lambda self: [print]}, {}, "instances of meshloop.Hook"),
        ({"block": lambda self, index: None}, {}, r"block\(0\) must return"),
        ({"task": lambda self: setattr(self, "seed", 1)}, {}, "seed cannot change"),
        ({}, {"train_also": "norm"}, "train_also has no effect"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(members, knobs, complaint):
    experiment = type("Mistaken", (Tiny,), members | {"__module__": __name__})
    with pytest.raises(UserError, match=complaint):
        meshloop.train_and_evaluate(experiment(**knobs), "job", decode_during_train=True)
    assert not pathlib.Path("job").exists()


def test_a_block_on_a_model_without_blocks_is_refused():
    class Mistaken(vision.MnistViT):
        def block(self, index):
            return super().block(index)

    with pytest.raises(UserError, match="block has no effect"):
        meshloop.train_and_evaluate(Mistaken, "job")


@pytest.mark.extended
def test_verify_passes_own_layers_and_finds_what_decoding_would_not_run():
    assert len(meshloop.verify(Mixed(num_layers=2))) == 8
    shifted = type("Mistaken", (Tiny,), {"mlp": own_layers.Shifted, "__module__": __name__})
    for experiment in (shifted, with_decoder(own_layers.TrainsOtherwise)):
        with pytest.raises(RunError, match="failed: cached decoding equals the full forward pass"):
            meshloop.verify(experiment(init_std=0.3))


def test_the_captioners_encoder_applies_dropout():
    model = fdl.build(vision.DigitCaptioner(dropout=0.5, encoder_layers=1).task()).model
    batch = model.example_batch()
    batch["image"] += 100
    variables = jax.jit(functools.partial(model.init, method="score"))(jax.random.key(0), batch)
    embed = jax.jit(functools.partial(model.apply, variables, method="_input_embeddings"))
    dropped = embed(batch | {"row_keys": jax.random.split(jax.random.key(0), 1)})
    assert not np.allclose(dropped.vectors, embed(batch).vectors)
