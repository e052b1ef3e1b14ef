"""Measures meshloop beside its peers. docs/performance.md has the method and the results."""

import argparse
import functools
import multiprocessing
import pathlib
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import corpora
import inference
import post_training
import scaling
import serving
import training
from checkpoints import checkpoints
from gpu import gpu
from harness import T5, Bench


def apart(part: Callable[[Bench], None]) -> Callable[[Bench], None]:
    """For a part that runs JAX itself. A process's peak memory counts that of its parent."""

    def run(bench: Bench) -> None:
        process = multiprocessing.get_context("fork").Process(target=part, args=(bench,))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(1)

    return run


OF_ONE_SIZE: dict[str, Any] = {
    "startup": training.startup,
    **{size: functools.partial(training.train, size=size) for size in training.SHAPES},
    "speedrun": training.speedrun,
    **{f"batch{n}": functools.partial(inference.concurrent, streams=n) for n in (16, 64)},
    **{
        f"{work.__name__}{'_lora' * bool(rank)}": functools.partial(work, rank=rank)
        for work in (post_training.dpo, post_training.grpo)
        for rank in (0, 16)
    },
    "memory": corpora.memory,
    "reports": corpora.reports,
    "context": scaling.context,
    "experts": scaling.experts,
    "sharing": training.sharing,
    "idle": serving.idle,
    "pause": serving.pause,
    "endurance": serving.endurance,
}
SCALED: dict[str, Any] = {
    **{
        kind: functools.partial(inference.evaluate, kind=kind)
        for kind in ("completions", "documents")
    },
    "lora": training.lora,
    "decode": inference.decode,
    "t5": functools.partial(inference.decode, model=T5),
    "embed": inference.embed,
    "stream": functools.partial(inference.concurrent, streams=1),
    "data": apart(corpora.prepare),
    "checkpoints": apart(checkpoints),
    "infer": apart(scaling.infer),
    "serve": serving.serve,
}
PARTS = OF_ONE_SIZE | SCALED | {"gpu": gpu}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all but gpu")
    add("--peers", type=pathlib.Path, default="peers", help="the folder that install-peers filled")
    add("--peer_dtypes", default="float32,bfloat16")
    add("--data_dir", type=pathlib.Path, default="data", help="see docs/code.md")
    add("--rounds", type=int, default=3)
    add("--scales", type=int, nargs="+", default=[1, 10], help="of the inputs")
    args = parser.parse_args()
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"unknown parts: {sorted(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        folders = args.peers.resolve(), args.peer_dtypes.split(","), args.data_dir.resolve()
        bench = Bench(*folders, args.rounds, pathlib.Path(scratch))
        for name in args.parts or OF_ONE_SIZE | SCALED:
            for bench.scale in args.scales if name in SCALED else [1]:
                PARTS[name](bench)


if __name__ == "__main__":
    main()
