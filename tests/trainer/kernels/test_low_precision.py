"""int8 and fp8 products, and frozen weights in int8 and int4."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerator_support import TARGETS
from hub_support import write_model
from kernel_support import assert_same_with_gradients, normal
from meshloop.configs import hf
from meshloop.trainer.kernels import target
from meshloop.trainer.kernels.matmul import project
from meshloop.trainer.kernels.quantized import Int4Matrix, narrowed
from support import Tiny, arrays, assert_same_state, losses, metrics, write_lines

import meshloop
from meshloop import UserError

PRECISIONS = pytest.mark.parametrize("precision", ["int8", "fp8"])


@PRECISIONS
def test_products_are_near_float32s_and_the_cpu_emulates_an_accelerators(precision):
    def low(x, matrix):
        return project(x, matrix, "float32", precision)

    def on_a_gpu(x, matrix):
        with target.use(target.ANY_ACCELERATOR):
            return jax.vjp(low, x, matrix)[0]

    inputs = normal(2, 9, 64), normal(24, 64)
    tolerance = {"int8": 0.02, "fp8": 0.08}[precision]
    assert_same_with_gradients(low, lambda x, m: x @ m.T, *inputs, tolerance=tolerance)
    assert abs(low(*inputs) - inputs[0] @ inputs[1].T).max() > 0.01
    np.testing.assert_allclose(low(*inputs), on_a_gpu(*inputs), atol=1e-4)
    held = narrowed(jnp.asarray(inputs[1]), precision)
    np.testing.assert_array_equal(low(inputs[0], held), low(*inputs))


@PRECISIONS
def test_a_token_depends_on_no_other_and_zeros_stay_finite(precision):
    low = jax.jit(lambda x, matrix: project(x, matrix, "float32", precision))
    x, matrix = normal(4, 32), normal(8, 32)
    np.testing.assert_array_equal(
        low(x * np.float32([[1], [1e6], [0], [1]]), matrix)[0], low(x, matrix)[0]
    )
    x[1], matrix[:] = 0, 0
    d_x, d_matrix = jax.grad(lambda *a: low(*a)[:3].sum(), (0, 1))(x, matrix)
    assert not d_x.any()
    np.testing.assert_allclose(d_matrix, np.tile(x[:3].sum(0), (8, 1)), atol=1e-5)


@pytest.mark.parametrize("shape", [(5, 64), (2, 3, 24), (4, 6)])
def test_int4_stays_within_half_a_level_of_most_weights(shape):
    matrix = normal(*shape)
    matrix[0] = 0
    held = jax.jit(functools.partial(narrowed, dtype="int4"))(matrix)
    assert isinstance(held, Int4Matrix) == (shape[-1] % 8 == 0) and held.shape == shape
    error = held.astype("float32") - matrix
    assert not error[0].any() and error.std() < 0.08 * matrix.std()


def test_a_precision_that_the_accelerator_lacks_is_refused():
    for name, precision in (("a100", "fp8"), ("tpu-v5e", "fp8")):
        with pytest.raises(UserError, match=f"{TARGETS[name].kind} cannot multiply fp8"):
            meshloop.inspect(Tiny(matmul_precision=precision), accelerator=name)
    assert not meshloop.inspect(Tiny(matmul_precision="fp8"))["fits"]["a100"]
    with pytest.raises(UserError, match="frozen_dtype=int4 has no effect"):
        meshloop.train_and_evaluate(Tiny(frozen_dtype="int4"), "job")


def scored_by_the_engine(experiment, job, tokens, **knobs):
    predictor = meshloop.Predictor(experiment, job, mesh={"fsdp": 4}, decode_slots=1, **knobs)
    [row] = predictor.generate([tokens], max_new_tokens=0, prompt_logprobs=True)
    return -np.mean([x for x in row["prompt_logprobs"] if x is not None])


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.extended
def test_a_checkpoint_opens_under_any_precision_and_decodes_as_it_evaluates(precision):
    tokens = list(range(40, 72))
    np.save("a.npy", tokens)
    knobs = {"eval_files": "a.npy", "init_std": 0.3, "num_train_steps": 2}
    result = meshloop.train_and_evaluate(
        Tiny(matmul_precision=precision, **knobs), "job", eval_on_test=True
    )
    low = result["eval_validation"]["loss"]
    exact = meshloop.evaluate(Tiny(matmul_precision="default"), "job")["validation"][0]["loss"]
    assert 1e-4 < abs(low - exact) < 0.05
    assert scored_by_the_engine(Tiny, "job", tokens) == pytest.approx(low, abs=abs(low - exact) / 4)


@pytest.mark.parametrize(
    ("dtype", "mesh"),
    [("int4", {"fsdp": 2, "tensor": 2}), pytest.param("int8", None, marks=pytest.mark.extended)],
)
def test_lora_over_quantized_weights_resumes_decodes_and_exports_one_model(dtype, mesh):
    tokens = list(range(40, 72))
    np.save("a.npy", tokens)
    data = write_lines("a.jsonl", [{"text": bytes(tokens).decode()}])
    knobs = {"pretrained": write_model(), "train_files": data, "eval_files": "a.npy", "seq_len": 32}
    knobs |= {"lora_rank": 2, "frozen_dtype": dtype, "dtype": "float32", "learning_rate": 0.1}
    knobs |= {"num_train_steps": 4, "save_interval_steps": 2, "train_also": "down.kernel$"}
    experiment = hf.Finetune(mesh=mesh, **knobs)
    result = meshloop.train_and_evaluate(experiment, "job", eval_on_test=True)
    first, last = arrays("job", 2), arrays("job", 4)
    codes = "params.layer_0.mlp.up.kernel.values"
    assert last[codes].nbytes == 32 * 32 // (2 if dtype == "int4" else 1)
    assert (first[codes] == last[codes]).all() and "params.layer_0.mlp.down.kernel" in last

    flags = {"restore_checkpoint_dir": "job", "restore_checkpoint_step": 2}
    meshloop.train_and_evaluate(experiment, "again", **flags)
    assert_same_state(last, arrays("again", 4))
    loss = pytest.approx(result["eval_validation"]["loss"], abs=2e-3)
    assert scored_by_the_engine(hf.Finetune, "job", tokens) == loss
    meshloop.export(hf.Finetune, "job", output_dir="out")
    exported = hf.Pretrained(pretrained="out", eval_files="a.npy", seq_len=32)
    assert meshloop.evaluate(exported, "other")["validation"][0]["loss"] == loss


@pytest.mark.extended
@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_frozen_experts_are_quantized_from_a_warm_start_too(dtype):
    knobs = {"num_experts": 4, "num_train_steps": 2, "init_std": 0.1}
    meshloop.train_and_evaluate(Tiny(**knobs), "base")
    knobs |= {"lora_rank": 2, "mesh": {"expert": 2, "fsdp": 2}}
    meshloop.train_and_evaluate(Tiny(warm_start_dir="base", **knobs), "floats")
    knobs["frozen_dtype"] = dtype
    meshloop.train_and_evaluate(Tiny(warm_start_dir="base", **knobs), "job")
    assert losses("job") == pytest.approx(losses("floats"), abs=0.02)
    assert metrics("job")[0]["grad_norm"] == pytest.approx(metrics("floats")[0]["grad_norm"], 0.2)
    meshloop.train_and_evaluate(Tiny(warm_start_dir="job", **knobs), "next")
    name = "params.layer_0.mlp.up_kernel.values"
    np.testing.assert_array_equal(arrays("next", 2)[name], arrays("job", 2)[name])
    assert scored_by_the_engine(Tiny, "job", [1, 2, 3], weight_dtype="bfloat16") > 0
