"""Real processes, over gloo on loopback."""

import pathlib
import re
import signal

import pytest
from support import (
    finish,
    free_port,
    losses,
    metrics,
    records,
    run,
    start,
    start_two,
    steps,
    wait_for,
    write_lines,
)

PASSES = ("--eval_on_test", "--decode_during_train")
LONG = ("--model=Tiny", "--job_log_dir=job", "--fdl.num_train_steps=100000")


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    """The last evaluation batch has one row, so one of two processes gets none of it."""
    folder = tmp_path_factory.mktemp("single")
    rows = [{"text": f"document number {n} and more"} for n in range(4)]
    flags = ["--model=Tiny", f"--fdl.eval_files={write_lines(folder / 'a.jsonl', rows)}"]
    flags += ["--fdl.batch_size=3", "--fdl.packing=false", "--fdl.dropout=0.1"]
    run(*flags, *PASSES, f"--job_log_dir={folder / 'job'}")
    return folder / "job", flags


def assert_same_results(job, expected):
    assert losses(job) == pytest.approx(losses(expected)[-len(losses(job)) :], abs=1e-5)
    ours, theirs = (metrics(folder, "eval_test_validation")[-1] for folder in (job, expected))
    assert ours == pytest.approx(theirs, rel=1e-4)
    assert sorted(row["id"] for row in records(job, "eval", 6)) == list(range(4))
    assert records(job, "decoder", 6) == records(expected, "decoder", 6)


@pytest.mark.extended
def test_two_launched_processes_give_the_single_process_results(single):
    expected, flags = single
    run("--mode=launch", *flags, *PASSES, "--job_log_dir=two", "--fdl.mesh={'fsdp': 2}")
    assert_same_results("two", expected)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("devices", "layout"),
    [
        (1, ["--fdl.mesh=None"]),
        (2, ["--fdl.mesh={'data': 2, 'tensor': 2}", "--fdl.dcn_mesh={'tensor': 2}"]),
    ],
)
def test_two_processes_resume_the_run_of_one_and_follow_it(single, devices, layout):
    expected, flags = single
    launch = ["--mode=launch", *flags, *layout, "--job_log_dir=two"]
    source = f"--restore_checkpoint_dir={expected}/checkpoints/checkpoint_00000002"
    run(*launch, source, "--runtime.evaluator=true", devices=devices)
    assert [row["step"] for row in metrics("two", "eval_test_validation")] == [4, 6]
    pathlib.Path("two/status/eval_validation/6.json").unlink()
    for mode in ("eval", "decode_once"):
        run(*launch, f"--launch_mode={mode}", devices=devices)
    assert_same_results("two", expected)


@pytest.mark.extended
def test_a_signal_to_one_process_stops_both_and_a_death_is_told():
    for victim, number in [(1, signal.SIGTERM), (0, signal.SIGKILL)]:
        processes, before = start_two(*LONG), steps("job")
        wait_for(lambda before=before: set(steps("job")) - set(before), processes[0])
        processes[victim].send_signal(number)
        if number == signal.SIGKILL:
            assert re.search("process 0 on .* died", finish(processes[1], 1, timeout=60))
            finish(processes[0], -9)
        else:
            outputs = [finish(process, 75) for process in processes]
            assert all(f"with step {steps('job')[-1]} saved" in output for output in outputs)


@pytest.mark.extended
def test_an_exception_in_one_process_is_told_by_both():
    for process in start_two("--model=Unlucky"):
        assert "ZeroDivisionError: a bug in the data" in finish(process, 1, timeout=60)


@pytest.mark.extended
def test_ctrl_c_ends_a_launch_and_its_evaluator_with_75():
    launcher = start("--mode=launch", *LONG, "--runtime.evaluator=true")
    wait_for(lambda: steps("job"), launcher)
    launcher.send_signal(signal.SIGINT)
    output = finish(launcher, 75)
    assert output.count(f"with step {steps('job')[-1]} saved") == 2


@pytest.mark.extended
def test_after_a_signal_only_the_slow_step_under_way_is_finished():
    trainer = start("--model=Slow", "--job_log_dir=job")
    wait_for(pathlib.Path("started_4").exists, trainer)
    trainer.send_signal(signal.SIGTERM)
    assert "with step 4 saved" in finish(trainer, 75)


@pytest.mark.extended
@pytest.mark.parametrize("is_shared", [True, False])
def test_processes_use_the_compile_cache_only_if_they_share_it(is_shared):
    place = "--model=Tiny", f"--server_addr=127.0.0.1:{free_port()}", "--num_hosts=2"
    processes = [
        start(*place, f"--host_idx={n}", f"--runtime.cache_dir=cache{0 if is_shared else n}")
        for n in range(2)
    ]
    outputs = [finish(process) for process in processes]
    assert ("without the compile cache" in outputs[0]) != is_shared
    assert any(pathlib.Path("cache0/compiled").glob("*/*")) == is_shared


@pytest.mark.extended
def test_the_watchdog_shows_where_a_step_hangs():
    trainer = start("--model=Unlucky", "--fdl.hangs=true", "--runtime.watchdog_seconds=1")
    try:
        assert any("Step 21 has made no progress for 1 s" in line for line in trainer.stdout)
        assert any("time.sleep(600 * self.hangs)" in line for line in trainer.stdout)
    finally:
        trainer.kill()
