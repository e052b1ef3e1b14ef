"""How meshloop compares with itself: by context, by experts, and beside a bare compiled method."""

import functools
import statistics
import sys
import time

from harness import ROOT, Bench, metrics, training_speed


def context(bench: Bench) -> None:
    print("\nPeak memory in training: 4 layers, 4 heads, width 256, one row")
    for length in (2048, 4096, 8192):
        knobs = {"model_dim": 256, "seq_len": length, "batch_size": 1, "num_train_steps": 2}
        run, _ = bench.meshloop("--model=lm.Synthetic", **knobs)
        print(f"  context {length:,}: {run.peak_bytes / 1e6:,.0f} MB", flush=True)


def experts(bench: Bench) -> None:
    print("\nA step of 8,192 tokens: 2 layers, width 256, experts of 512")
    knobs = {"num_layers": 2, "model_dim": 256, "mlp_dim": 512, "seq_len": 128, "batch_size": 64}
    knobs |= {"num_train_steps": 2 + bench.rounds, "summary_interval_steps": 1}
    for present, used in ((4, 2), (8, 2), (32, 2), (32, 8)):
        sizes = {"num_experts": present, "experts_per_token": used}
        run = training_speed(*bench.meshloop("--model=lm.Synthetic", **knobs, **sizes), 1)
        print(f"  {used} of {present} experts: {8192 / run.speed:.2f} s", flush=True)


def infer(bench: Bench) -> None:
    sys.path.insert(0, str(ROOT))
    import jax
    from meshloop.trainer.backends.startup import tune_allocator
    from meshloop.trainer.config.runtime import make_runtime
    from meshloop.trainer.job.session import Session

    import meshloop

    tune_allocator()
    path = bench.data_dir / "lambada_test.jsonl"
    knobs = {"num_train_steps": 0, "seq_len": 512, "batch_size": 4}
    lines = path.read_bytes().splitlines(keepends=True)[: 300 * bench.scale]
    knobs["eval_files"] = path = bench.scratch / "passages.jsonl"
    path.write_bytes(b"".join(lines))
    _, trained = bench.meshloop("--model=lm.Quickstart", **knobs)
    runner = meshloop.InferenceRunner("lm.Quickstart", trained)
    session = Session(meshloop.get_model("lm.Quickstart")(**knobs), make_runtime(), ["eval"])
    data = session.datasets["eval"][0].for_inference()
    data.prepare(make_runtime({"cache_dir": bench.scratch / "cache"}))
    batches = jax.device_put(list(data.batches(0, range(4))))
    batches = [batch for batch in batches if len(batch["inputs"]) == 4]
    score = functools.partial(
        jax.jit(functools.partial(runner.model.apply, method="score")), {"params": runner.params}
    )

    def bare() -> float:
        start = time.perf_counter()
        jax.block_until_ready([score(batch) for batch in batches])
        return len(lines) / (time.perf_counter() - start)

    def whole() -> float:
        _, job = bench.meshloop(
            "--model=lm.Quickstart", "--mode=infer", f"--restore_checkpoint_dir={trained}"
        )
        return metrics(job, "infer_score_test_validation")[0]["examples_per_second"]

    pairs = [(whole(), bare()) for _ in range(bench.rounds + 1)][1:]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    print(f"\nScoring {len(lines):,} passages with lm.Quickstart")
    print(f"  infer: {ours:.0f} a second; the bare method: {theirs:.0f}; ratio {ours / theirs:.2f}")
