"""Steps as the H100's own compiler makes them. It needs the cuda extra and a C compiler, no GPU."""

import importlib.util
import json
import mmap
import os
import pathlib
import re
import subprocess

import pytest
from encoder_support import LARGEST_WITH_ENCODERS
from family_support import LARGEST, write_config
from support import finish, start

pytestmark = pytest.mark.h100

SMALL = {"num_layers": 2, "model_dim": 4096, "vocab_size": 16_384, "batch_size": 16}
ATTENTION = {"__cudnn$fmhaScaleBiasSoftmax", "__cudnn$fmhaScaleBiasSoftmaxBackward"}


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    """cuDNN compiles without a GPU, but then loads its kernels. This library pretends to."""
    [root] = importlib.util.find_spec("nvidia.cudnn").submodule_search_locations
    with pathlib.Path(root, "lib/libcudnn_engines_runtime_compiled.so.9").open("rb") as file:
        image = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        names = {name.decode() for name in re.findall(rb"\0(cu[A-Z]\w+)(?=\0)", image)}
    lines = ["static char something[4096];"]
    for name in sorted(names):
        if name in ("cuLibraryLoadData", "cuLibraryGetKernel", "cuKernelGetFunction"):
            lines.append(f"int {name}(void **out) {{ *out = something; return 0; }}")
        else:  # 34 says that the library is a stub.
            status = 0 if name.startswith(("cuLibrary", "cuKernel", "cuFunc", "cuModule")) else 34
            lines.append(f"int {name}() {{ return {status}; }}")
    folder = tmp_path_factory.mktemp("driver")
    (folder / "driver.c").write_text("\n".join(lines))
    subprocess.run(["cc", "-shared", "-fPIC", "-olibcuda.so.1", "driver.c"], cwd=folder, check=True)
    return folder


def compiled(model, devices, **knobs):
    flags = [f"--fdl.{name}={value}" for name, value in knobs.items()]
    flags += ["--mode=inspect", "--compile", "--accelerator=h100", "--output_format=json"]
    with open("log", "w+") as log:
        output = finish(start(*flags, f"--model={model}", f"--num_devices={devices}", stderr=log))
    return json.loads(output), pathlib.Path("log").read_text()


@pytest.fixture
def sound(driver, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver))

    def check(*arguments, **knobs):
        facts, log = compiled(*arguments, **knobs)
        assert "No fused kernel" not in log and "rematerialization" not in log
        assert facts["compiler"] == "gpu" and facts["fits"] == {"h100": True}
        assert facts["custom_calls"].keys() >= ATTENTION
        assert facts["decode"]["custom_calls"]["__cudnn$fmhaSoftmax"]
        for step in (facts, facts["decode"]):
            assert not step["data_dependent_branches"]
            assert "float32" not in step["large_collective_bytes"]
        return facts

    return check


@pytest.mark.parametrize(("model", "devices"), [("lm.GPT2Small", 8), ("lm.Llama8B", 64)])
def test_presets_fit_as_estimated_and_leave_room_for_55_percent_mfu(sound, model, devices):
    facts = sound(model, devices)
    assert facts["bytes"]["total"] == pytest.approx(facts["peak_bytes"], rel=0.15)
    assert 0.55 <= facts["mfu_bound"] < 1
    # Each gradient leaves a device at least once, in two bytes.
    assert facts["collective_bytes"]["bfloat16"] > 1.9 * facts["parameters"]


def test_heads_that_the_mesh_does_not_divide_with_a_window_fp8_and_muon(sound):
    knobs = {"sliding_window": 1000, "matmul_precision": "fp8", "optimizer": "muon"}
    facts = sound("lm.Llama1B", 16, mesh={"tensor": 8, "sequence": 2}, **SMALL, **knobs)
    assert facts["custom_calls"]["__cublas$lt$matmul$f8"] and "all-to-all" in facts["collectives"]


def test_experts_in_a_pipeline(sound):
    knobs = SMALL | {"num_experts": 8, "mlp_dim": 1024, "batch_size": 32}
    facts = sound("lm.Llama1B", 8, mesh={"stage": 2, "fsdp": 2, "expert": 2}, **knobs)
    assert facts["custom_calls"]["mosaic_gpu_v2"]
    assert facts["decode"]["custom_calls"]["mosaic_gpu_v2"] == 2 * 3


def test_lora_over_int4_on_very_long_rows(sound):
    knobs = SMALL | {"lora_rank": 8, "frozen_dtype": "int4", "seq_len": 32_768, "batch_size": 1}
    facts = sound("lm.Llama1B", 1, **knobs)
    assert facts["bytes"]["weights"] < facts["parameters"]


@pytest.mark.parametrize(
    ("name", "changes", "reasons"),
    [
        ("gpt_oss", {"num_local_experts": 8}, []),
        ("gemma3_text", {"sliding_window_pattern": 2}, []),
        ("phi3", {}, []),
        ("gemma2", {}, ["attention, since its scores", "paged attention, since its scores"]),
        (
            "deepseek_v3",
            {"first_k_dense_replace": 1, "n_routed_experts": 16},
            ["paged attention, since cuDNN needs keys and values apart"],
        ),
    ],
)
def test_each_kind_of_attention_is_fused_or_says_why_not(
    driver, monkeypatch, name, changes, reasons
):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver))
    folder = write_config(LARGEST[name] | {"model_type": name, "num_hidden_layers": 2} | changes)
    split = "expert" if name == "gpt_oss" else "tensor"  # Half its width is no multiple of 64.
    knobs = {"pretrained": folder, "seq_len": 8192, "mesh": {"fsdp": 4, split: 2}}
    facts, log = compiled("hf.Finetune", 8, **knobs, dtype="bfloat16", decode_context=16_384)
    told = re.findall("No fused kernel for (.*)", log)
    assert len(told) == len(reasons) and all(map(str.startswith, told, reasons, strict=True))
    assert facts["compiler"] == "gpu" and facts["fits"] == {"h100": True}
    assert (facts["custom_calls"].keys() >= ATTENTION) == (name != "gemma2")
    assert ("__cudnn$fmhaSoftmax" in facts["decode"]["custom_calls"]) == (not reasons)
    assert "rematerialization" not in log and not facts["data_dependent_branches"]


@pytest.mark.long
@pytest.mark.parametrize("name", LARGEST_WITH_ENCODERS)
def test_an_encoders_attention_is_fused_or_says_why_not(driver, monkeypatch, name):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver))
    depth = {"num_layers": 2, "num_decoder_layers": 2} if name == "t5" else {"num_hidden_layers": 2}
    knobs = {"pretrained": write_config(LARGEST_WITH_ENCODERS[name] | depth), "seq_len": 512}
    facts, log = compiled("hf.Finetune", 8, **knobs, batch_size=64, dtype="bfloat16")
    told = set(re.findall("No fused kernel for .* since (.*?)\\.", log))
    assert told == ({"it has a position bias", "it is cross-attention"} if name == "t5" else set())
    assert facts["compiler"] == "gpu" and facts["fits"] == {"h100": True}
    assert (facts["custom_calls"].keys() >= ATTENTION) == (name == "bert")


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="this machine has a driver")
def test_without_a_driver_it_says_what_is_missing():
    facts, log = compiled("lm.Quickstart", 1, num_layers=1)
    assert "libcuda.so.1" in log and facts["compiler"] == "gpu"
    assert not facts["custom_calls"].keys() & ATTENTION
