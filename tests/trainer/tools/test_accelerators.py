"""Plans, meshes and messages for accelerators, as far as they can be had without a compiler."""

import dataclasses
import itertools
import json
import math

import jax
import pytest
from meshloop.configs import lm
from meshloop.trainer.backends.mesh import arranged, mesh_shape
from meshloop.trainer.core import hardware
from meshloop.trainer.core.errors import RunError
from meshloop.trainer.kernels import target
from meshloop.trainer.tools import roofline, topology
from meshloop.trainer.tools.hlo import Program
from support import Tiny, losses, records

import meshloop
from meshloop import UserError, cli

H100 = hardware.ACCELERATORS["h100"]
PRESETS = {"lm.GPT2Small": 8, "lm.Llama1B": 8, "lm.Llama8B": 64, "lm.Llama70B": 256}


@pytest.mark.parametrize(("model", "devices"), [*PRESETS.items(), ("lm.Llama8B", 8)])
def test_defaults_are_chosen_to_fit(model, devices, capsys):
    flags = f"--model={model}", f"--num_devices={devices}", "--output_format=json"
    assert cli.run(["--mode=inspect", "--accelerator=h100", *flags]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["fits"] == {"h100": True} and facts["microbatches"] >= 1
    assert facts["bytes"]["total"] < 0.87 * H100.usable_memory


def test_what_the_user_sets_stands_and_less_memory_means_a_smaller_step():
    def chosen(accelerator, **knobs):
        facts = meshloop.inspect(lm.Llama8B(**knobs), accelerator=accelerator, num_devices=64)
        return facts["remat"], facts["microbatches"], facts["fits"][accelerator]

    assert chosen("h100") == ("dots", 4, True)
    assert chosen("a100-40gb")[:2] > ("dots", 4)
    assert chosen("h100", microbatches=1) == ("full", 1, True)
    assert chosen("h100", microbatches=1, remat="none") == ("none", 1, False)


@pytest.mark.extended
@pytest.mark.parametrize("mesh", [{"fsdp": 2, "tensor": 2}, None])
def test_an_accelerators_dtypes_and_choices_stay_on_the_curve(mesh, monkeypatch, capsys):
    knobs = {"num_train_steps": 4, "batch_size": 16, "num_layers": 2, "scan_layers": True}
    knobs |= {"optimizer": "muon", "temperature": 0.5, "top_k": 5, "decode_slots": 2}
    meshloop.train_and_evaluate(Tiny(**knobs), "exact")
    monkeypatch.setattr(hardware, "memory", lambda device, free=False: 300_000)
    monkeypatch.setattr(target, "current", lambda: target.ANY_ACCELERATOR)
    meshloop.train_and_evaluate(Tiny(dtype="bfloat16", mesh=mesh, **knobs), "job")
    assert losses("job") == pytest.approx(losses("exact"), abs=0.01)
    told = capsys.readouterr().err
    assert "Each step: microbatches=" in told and "microbatches=1 " not in told


@pytest.mark.extended
@pytest.mark.parametrize(
    "sampling", [{}, {"top_p": 0.5, "repetition_penalty": 2, "top_logprobs": 2}]
)
def test_sampling_without_branches_gives_the_same_tokens(sampling, monkeypatch):
    experiment = Tiny(num_train_steps=0, init_std=0.3, mesh={"fsdp": 4}, **sampling)
    meshloop.train_and_evaluate(experiment, "job")
    meshloop.decode(experiment, "job", once=True)
    monkeypatch.setattr(target, "current", lambda: target.ANY_ACCELERATOR)
    meshloop.decode(experiment, "other", once=True, restore_checkpoint_dir="job")
    found, expected = (
        [r["tokens"] for r in records(job, "decoder", 0)] for job in ("other", "job")
    )
    assert found == expected and len(found) == 2


@pytest.mark.parametrize(
    "model",
    [
        "lm.Llama8B",
        *(
            pytest.param(m, marks=pytest.mark.extended)
            for m in ("lm.GPT2Small", "lm.Llama1B", "lm.Llama70B")
        ),
    ],
)
def test_presets_lower_for_a_tpu_with_its_kernels(model):
    facts = meshloop.inspect(model, accelerator="tpu-v5p", num_devices=PRESETS[model], compile=True)
    assert facts["custom_calls"]["tpu_custom_call"] >= 3
    assert ("tpu_custom_call" in facts["decode"]["custom_calls"]) == (PRESETS[model] > 8)


@pytest.mark.extended
@pytest.mark.parametrize("devices", [1, 8])
def test_experts_lower_for_a_tpu(devices):
    experiment = lm.Llama8B(num_layers=1, num_experts=8, mesh={"expert": devices})
    facts = meshloop.inspect(experiment, accelerator="tpu-v6e", compile=True)
    assert facts["custom_calls"]["tpu_custom_call"] > 3


@dataclasses.dataclass(frozen=True)
class Chip:
    id: int
    coords: tuple
    device_kind: str
    platform: str = "tpu"
    core_on_chip: int = 0


@pytest.mark.parametrize("name", ["tpu-v4", "tpu-v5e", "tpu-v5p", "tpu-v6e"])
def test_every_ordinary_tpu_slice_gets_a_mesh(name):
    chip = hardware.ACCELERATORS[name]
    for count, tensor, data in itertools.product((8, 16, 32, 64, 128, 256), (1, 2, 4, 8), (1, 2)):
        if tensor * data > count:
            continue
        sides = [*topology.slice_shape(count, 1 + chip.cores), 1][:3]
        places = enumerate(itertools.product(*map(range, sides)))
        chips = [Chip(number, place, chip.kind) for number, place in places]
        shape = mesh_shape({"data": data, "fsdp": -1, "tensor": tensor}, count, "", "")
        mesh = arranged(shape, chips)
        assert math.prod(sides) == len(set(mesh.flat)) == count and list(mesh.shape) == shape


def test_a_job_meant_for_an_accelerator_stops_without_one(monkeypatch):
    with pytest.raises(UserError, match=r"run on a TPU, but JAX found none.*tpu extra"):
        meshloop.train_and_evaluate(Tiny, "job", runtime={"expected_platform": "tpu"})
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.setenv("SLURM_JOB_GPUS", "0")
    with pytest.raises(UserError, match=r"run on a GPU.*JAX_PLATFORMS=cpu"):
        meshloop.train_and_evaluate(Tiny, "job")


def test_exhausted_memory_names_the_knobs_that_help():
    class Greedy(meshloop.Hook):
        def before_step(self, step, state):
            jax.block_until_ready(jax.jit(lambda x: x + jax.numpy.ones((2**24, 2**24)))(1.0))

    class Hungry(Tiny):
        def hooks(self):
            return [Greedy()]

    with pytest.raises(RunError, match=r"(?s)ran out of memory.*microbatches, remat=full"):
        meshloop.train_and_evaluate(Hungry, "job")


PROGRAM = """
%body (p: s32[]) -> s32[] {
  %x = bf16[1000,1000]{1,0} parameter(0)
  %start = ((bf16[1000,1000]), bf16[16000,1000]) all-gather-start(%x), replica_groups=[1,16]<=[16]
  %y = (bf16[1000,1000]{1,0}, s8[9]) custom-call(%x, %x), custom_call_target="__cublas$lt$matmul", backend_config={"lhs_contracting_dimensions":["1"]}
  %done = bf16[16000,1000]{1,0} all-gather-done(%start)
}

ENTRY %main (p: s32[]) -> s32[] {
  %p = f32[1000]{0} parameter(0)
  %loop = (s32[]) while(%p), condition=%test, body=%body, backend_config={"known_trip_count":{"n":"5"}}
  %sum = f32[1000]{0} all-reduce(%p), replica_groups=mesh['a'=8,'b'=2] {'b'}, to_apply=%add
}
"""  # noqa: E501


def test_the_bound_counts_every_turn_and_only_the_waiting():
    program = Program(PROGRAM)
    found = roofline.contents(program, 16)
    assert found["custom_calls"] == {"__cublas$lt$matmul": 5}
    assert found["collective_bytes"] == {"bfloat16": 5 * 15 * 2_000_000, "float32": 4000}
    product, gather = 2e9 / H100.flops, 30e6 / (8 * H100.network)
    assert roofline.least_seconds(program, H100, 16, 1) == pytest.approx(
        {
            "arithmetic": 5 * product,
            "memory": 0,
            "collectives": 5 * (gather - product) + 4000 / H100.link,
        }
    )
