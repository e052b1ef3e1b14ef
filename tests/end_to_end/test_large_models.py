"""Every axis of the mesh against one device, and plans against what really happens."""

import re

import jax
import numpy as np
import pytest
from meshloop.configs import lm
from support import Tiny, arrays, metrics, records, run, write_lines

import meshloop
from meshloop import UserError

# With SGD and no clipping, a gradient that is off by any factor shows in the curve.
KNOBS = {"num_layers": 8, "num_heads": 8, "num_kv_heads": 8, "model_dim": 32, "num_experts": 8}
KNOBS |= {
    "batch_size": 8,
    "dropout": 0.1,
    "optimizer": "sgd",
    "clip_norm": None,
    "learning_rate": 0.03,
}
KNOBS |= {
    "balance_loss_weight": 1.0,
    "scan_layers": True,
    "save_interval_steps": 6,
    "temperature": 0,
}


def curves(job):
    return [row[name] for row in metrics(job) for name in ("loss", "router_balance")]


@pytest.fixture(scope="module")
def one_device(tmp_path_factory):
    job = tmp_path_factory.mktemp("one")
    rows = [{"text": f"Packed document {n} " * (1 + n % 3)} for n in range(100)]
    knobs = KNOBS | {"train_files": write_lines(job / "a.jsonl", rows)}
    flags = ["--model=Tiny", *(f"--fdl.{name}={value}" for name, value in knobs.items())]
    run(*flags, f"--job_log_dir={job}", "--decode_during_train")
    return job, flags


@pytest.mark.extended
@pytest.mark.parametrize(
    ("mesh", "more"),
    [
        ("{stage: 2, expert: 2, tensor: 2}", "--decode_during_train"),
        ("{fsdp: 2, sequence: 2, stage: 2}", "--fdl.remat=full"),
        ("{data: 2, expert: 2, sequence: 2}", "--fdl.microbatches=2"),
    ],
)
def test_mixes_of_axes_give_the_one_device_curve_and_checkpoint(one_device, mesh, more):
    expected, flags = one_device
    output = run(*flags, f"--fdl.mesh={mesh}", more, "--job_log_dir=job", devices=8)
    assert "rematerialization" not in output
    assert curves("job") == pytest.approx(curves(expected), abs=1e-4)
    ours = arrays("job", 6)
    for name, array in arrays(expected, 6).items():
        np.testing.assert_allclose(ours[name], array, atol=1e-4, err_msg=name)
    if more == "--decode_during_train":
        assert records("job", "decoder", 6) == records(expected, "decoder", 6)


@pytest.mark.extended
def test_a_sequence_axis_need_not_divide_the_heads_and_balance_ignores_the_layout():
    knobs = {"num_experts": 4, "num_train_steps": 3, "optimizer": "sgd", "balance_loss_weight": 1.0}
    meshloop.train_and_evaluate(Tiny(mesh={"sequence": 4}, **knobs), "split")
    meshloop.train_and_evaluate(Tiny(mesh=None, microbatches=2, **knobs), "whole")
    assert curves("split") == pytest.approx(curves("whole"), abs=1e-5)


@pytest.mark.parametrize(
    ("knobs", "advice"),
    [
        ({"mesh": {"stage": 4}, "num_layers": 6}, r"stage axis \(4\) .* 6 layers.*\[2, 3, 6\]"),
        ({"mesh": {"expert": 4}, "num_experts": 6}, r"expert axis \(4\) .* 6 experts.*\[2, 3, 6\]"),
        ({"mesh": {"expert": 4}}, "num_experts is 0"),
        ({"mesh": {"sequence": 4}, "seq_len": 30}, r"sequence axis \(4\) .* 30 .*\[2, 3, 5, 6\]"),
        ({"num_experts": 1}, r"experts_per_token \(2\) exceeds num_experts \(1\)"),
        ({"mesh": None, "model_dim": 2**18}, "With pmap, each device would hold .* Use a mesh"),
    ],
)
def test_a_mesh_that_cannot_work_is_refused(knobs, advice):
    with pytest.raises(UserError, match=advice):
        meshloop.train_and_evaluate(Tiny(**knobs), "job")


def test_inspect_counts_the_bytes_that_devices_really_hold(monkeypatch, capsys):
    from meshloop.trainer.checkpoints.manager import Checkpointer

    held, save = [], Checkpointer.save

    def measure(self, state, *rest):
        held.append(sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(state)))
        save(self, state, *rest)

    monkeypatch.setattr(Checkpointer, "save", measure)
    mesh = {"expert": 2, "tensor": 2}
    meshloop.train_and_evaluate(Tiny(mesh=mesh, num_experts=4, num_train_steps=0), "job")
    planned = meshloop.inspect(Tiny(mesh=mesh), "job")["bytes"]
    assert held == [planned["weights"] + planned["optimizer"]]
    report = capsys.readouterr().out
    for line in (
        "mesh +this command",
        "num_experts +checkpoint_00000000 +4",
        "norm +language_model.LlamaBlocks",
    ):
        assert re.search(line, report)


def test_inspect_plans_for_devices_that_are_not_here():
    sharded = meshloop.inspect(lm.Llama70B(mesh={"fsdp": 32, "tensor": 8}))
    assert sharded["bytes"]["weights"] == pytest.approx(4 * 70_553_706_496 / 256, rel=0.01)
    assert sharded["fits"]["h100"] and not sharded["fits"]["tpu-v5e"] and not sharded["replicated"]
    whole = meshloop.inspect(lm.Llama8B(mesh=None), num_devices=64, accelerator="H100")
    assert whole["fits"] == {"h100": False} and "embedding" in whole["replicated"]


@pytest.mark.extended
@pytest.mark.long
def test_compiled_memory_falls_with_the_fsdp_axis():
    def compiled(devices):
        knobs = f"--fdl.mesh={{fsdp: {devices}}}", "--fdl.num_layers=32", "--fdl.batch_size=64"
        knobs += ("--fdl.remat=none",)
        report = run(
            "--mode=inspect", "--model=Synthetic", "--compile", "--fdl.model_dim=1024", *knobs
        )
        assert "all-gather" in report
        return int(re.search(r"on each \((.*) bytes", report)[1].replace(",", ""))

    assert compiled(2) / compiled(64) > 20
