import os
import pathlib
import pty
import re
import resource
import signal
import subprocess
import sys
import termios

import pytest
from support import (
    ROOT,
    arrays,
    assert_same_state,
    finish,
    losses,
    metrics,
    records,
    run,
    start,
    steps,
    wait_for,
)

from meshloop import cli

LONG = (
    "--model=Tiny",
    "--fdl.num_train_steps=600",
    "--fdl.save_interval_steps=50",
    "--fdl.dropout=0.1",
)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("--model=Quikstart", "Did you mean 'lm.Quickstart'"),
        ("--model=Tiny --fdl.num_layer=2", "Did you mean 'num_layers'"),
        ("--model=Tiny --eval_on_tset", "Did you mean '--eval_on_test'"),
        ("--model=Tiny --batch_size=2", "--fdl.batch_size=VALUE"),
        ("--model=Tiny --mode=trian", "Did you mean 'train'"),
        ("--model=Tiny --fdl.batch_size=big", "batch_size must be int >= 1"),
        ("--model=Tiny --fdl.batch_size", "needs a value"),
        ("--model=Tiny --runtime.pol_seconds=1", "poll_seconds"),
        ("--model=Tiny --restore_checkpoint_step=last", "restore_checkpoint_step"),
        ("--model=Tiny --fdl.mesh={'fsdp':3}", "needs 3 devices, but this run has 4"),
        (
            "--model=Tiny --fdl.mesh={'model':4}",
            "The axes are data, stage, fsdp, expert, sequence, tensor",
        ),
        ("--model=Tiny --fdl.mesh={'tensor':4}", "Sizes that do: [1, 2]"),
        ("--model=Tiny --fdl.model_dim=18", "model_dim (18) must be a multiple of num_heads (4)"),
        ("--model=Tiny --fdl.vocab_size=10", "257 tokens"),
        ("--model=Tiny --fdl.train_files=absent.txt", "no file matches"),
        ("--model=Tiny --fdl.eval_files=empty.txt", "is empty"),
        ("--model=Tiny --fdl.save_keep_interval_duration=soon", "such as 90s"),
        ("--model=Tiny --fdl.freeze=nothing", "matches no weight"),
        ("--model=Tiny --restore_checkpoint_dir=typo", "no checkpoint in"),
        ("--model=Tiny --job_log_dir=empty.txt/job", "Cannot create the job folder"),
        ("--model=Tiny --mode=eval", "no checkpoint in"),
        ("--model=Tiny --mode=decode", "no checkpoint in"),
        ("--model=Tiny --mode=decode_once --restore_checkpoint_dir=typo", "no checkpoint in"),
        ("--model=Tiny --mode=eval --eval_on_test", "no effect in --mode=eval"),
        ("--model=Tiny --num_hosts=2", "give all three"),
        ("--model=Tiny --runtime.expected_devices=16", "should have 16 devices, but JAX found 4"),
        ("--model=Tiny --fdl.dcn_mesh={'data':2}", "multiply to this run's 1 slices"),
        ("--model=Tiny --job_log_dir=s3://bucket/job", "only local paths and gs://"),
        ("--model=Tiny --mode=export", "needs --output_dir"),
        ("--model=Tiny train", "Unexpected argument"),
        ("--mode=train", "Name an experiment"),
        ("--exp=CharGPT", "--fdl.train_files=PATH"),
        ("--model=hf.Pretrained --mode=eval", "--fdl.pretrained="),
        ("--model=hf.Pretrained --mode=eval --fdl.pretrained=./typo", "does not exist"),
        ("--model=hf.Pretrained", "exactly one training set"),
        ("--module=absent.py --mode=list", "not a Python file"),
    ],
)
def test_a_mistake_gets_status_2_and_its_fix_before_anything_is_written(arguments, advice, capsys):
    pathlib.Path("empty.txt").touch()
    assert (
        cli.run(
            [*arguments.split(), "--runtime.tune_allocator=false"][
                : -1 if "=list" in arguments else None
            ]
        )
        == 2
    )
    out, err = capsys.readouterr()
    assert advice in err
    assert not out and len(err.splitlines()) <= 3
    assert os.listdir() == ["empty.txt"]


def test_help_shows_flags_and_knobs():
    assert "--restore_checkpoint_step" in run("--help")
    assert re.search(r"--fdl.num_layers=1 +int >= 1", run("--model=Tiny", "--help"))


def test_a_reader_that_leaves_early_gets_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, ROOT / "main.py", "--model=hf.Finetune", "--help"]
    ended = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (ended.returncode, ended.stderr) == (141, b"")


@pytest.mark.extended
def test_every_layout_gives_the_one_device_loss_curve():
    common = ("--model=Tiny", "--fdl.num_train_steps=30", "--fdl.batch_size=6", "--fdl.dropout=0.1")
    common += ("--fdl.save_interval_steps=30",)
    layouts = {
        "one": (1, "--fdl.microbatches=1"),
        "accumulated": (1, "--fdl.microbatches=3"),
        "pmap": (4, "--fdl.mesh=None"),
        "sharded": (4, "--fdl.mesh={'fsdp': 2, 'tensor': 2}"),
    }
    for name, (devices, knob) in layouts.items():
        run(*common, knob, f"--job_log_dir={name}", devices=devices)
        assert losses(name) == pytest.approx(losses("one"), abs=1e-4)
    assert len(losses("one")) == 30 and losses("one")[-1] < losses("one")[0] - 1
    # Saved on four devices, read on one, with no other flag.
    for name in ("one", "sharded"):
        run("--model=Tiny", "--mode=decode_once", f"--job_log_dir={name}")
    assert records("sharded", "decoder", 30) == records("one", "decoder", 30) != []


@pytest.mark.extended
def test_killed_and_signalled_runs_end_as_the_unbroken_one():
    run(*LONG, "--job_log_dir=unbroken")
    for number, status, after in [
        (signal.SIGKILL, -9, 50),
        (signal.SIGTERM, 75, 0),
        (signal.SIGINT, 75, 0),
    ]:
        before = max(steps("broken"), default=0) + after
        trainer = start(*LONG, "--job_log_dir=broken")
        wait_for(lambda before=before: max(steps("broken"), default=0) > before, trainer)
        trainer.send_signal(number)
        finish(trainer, status)
        if status == 75:
            assert steps("broken")[-1] >= metrics("broken")[-1]["step"]
    run(*LONG, "--job_log_dir=broken")
    assert losses("broken") == losses("unbroken")
    assert [row["step"] for row in metrics("broken")] == list(range(1, 601))
    assert_same_state(arrays("broken", 600), arrays("unbroken", 600))


@pytest.mark.filterwarnings("ignore:os.fork")
@pytest.mark.extended
def test_a_failed_final_save_fails_the_run_and_loses_nothing():
    def limit_file_size():
        """Above the size of model_params.txt, and far below that of the arrays."""
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))

    run("--model=Tiny", "--fdl.num_train_steps=2", "--fdl.mlp_dim=1024")
    arguments = ("--model=Tiny", "--fdl.num_train_steps=3")
    output = run(*arguments, "--runtime.compile_cache=false", status=1, preexec_fn=limit_file_size)
    assert "Saving step 3 failed" in output and "Done" not in output
    assert steps("runs/support.Tiny") == [2]
    assert "Resuming at step 2" in run(*arguments)


@pytest.mark.parametrize("mesh", ["None", "{'data': -1}"])
@pytest.mark.extended
def test_followers_take_every_step_and_a_second_trainer_is_refused(mesh):
    os.mkdir("job")
    common = ("--model=Tiny", "--job_log_dir=job", f"--fdl.mesh={mesh}")
    followers = [start(*common, f"--mode={mode}") for mode in ("eval", "decode")]
    wait_for(lambda: len(list(pathlib.Path("job").glob("status/follower-*"))) == 2, followers[0])
    trainer = start(*common, "--fdl.num_train_steps=5", "--fdl.save_max_to_keep=1")
    wait_for(pathlib.Path("job/model_params.txt").exists, trainer)
    trainer.send_signal(signal.SIGSTOP)
    try:
        assert cli.run([*common, "--runtime.tune_allocator=false"]) == 2
    finally:
        trainer.send_signal(signal.SIGCONT)
    for process in (trainer, *followers):
        finish(process)
    for name in ("eval_test_validation", "decode_test_prompts"):
        assert [row["step"] for row in metrics("job", name)] == [2, 4, 5]


@pytest.mark.extended
def test_a_terminal_gets_a_progress_bar():
    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    trainer = start(*LONG, "--multi_host_checkpointing", stdout=terminal, stderr=terminal)
    os.close(terminal)
    screen = b""
    with pytest.raises(OSError):  # Linux's way of saying that the other end has closed.
        while True:
            screen += os.read(reader, 4096)
    finish(trainer)
    assert re.search(rb"\rtrain: .*/600.*loss .* tokens/s", screen)
    assert b"one checkpoint format" in screen
