"""Times the checkpoint manager on a state of up to 1 GB, with and without its checksums."""

import collections
import shutil
import statistics
import sys
import time
from unittest import mock

from harness import ROOT, Bench


def checkpoints(bench: Bench) -> None:
    sys.path.insert(0, str(ROOT))
    import jax
    from meshloop.trainer.backends.startup import tune_allocator
    from meshloop.trainer.checkpoints import format, manager, reader, retention
    from meshloop.trainer.core import files
    from meshloop.trainer.distributed.processes import exchange

    tune_allocator()
    arrays = {
        f"w{n}": jax.random.normal(jax.random.key(n), (1024, 2048)) for n in range(12 * bench.scale)
    }
    wanted = {
        n: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for n, x in arrays.items()
    }
    update = jax.jit(lambda state: jax.tree.map(lambda x: -x, state), donate_argnums=0)
    root = files.resolve(bench.scratch / "checkpoints")
    saver = manager.Checkpointer(root, retention.Retention(), exchange)
    facts = {"id": "", "saved_at": 0, "experiment": "", "knobs": {}, "overridden": []}
    facts |= {"data_position": 0, "data_fingerprint": ""}
    seconds = collections.defaultdict(list)
    for step in range(2 * (2 * bench.rounds + 1)):
        checked = step % 2 == 0
        checksums = format.checksums if checked else lambda folder, names: dict.fromkeys(names, "")
        with mock.patch.object(format, "checksums", checksums):
            arrays = jax.block_until_ready(update(arrays))
            times = [time.perf_counter()]
            saver.save(arrays, format.Manifest(step=step, **facts), {})
            times.append(time.perf_counter())
            saver.wait()
            times.append(time.perf_counter())
            checkpoint = reader.Checkpoint(format.step_folder(root, step))
            checkpoint.verify(exchange)
            jax.block_until_ready(checkpoint.restore(wanted))
            times.append(time.perf_counter())
        shutil.rmtree(checkpoint.path)
        for name, first, last in (("blocked", 0, 1), ("save", 0, 2), ("restore", 2, 3)):
            seconds[name, checked] += [times[last] - times[first]] * (step > 1)
    saver.close()
    print(f"\nA state of {bench.scale / 10} GB")
    print(f"  a save blocks training for {statistics.median(seconds['blocked', True]):.2f} s")
    for name in ("save", "restore"):
        full, bare = (statistics.median(seconds[name, checked]) for checked in (True, False))
        print(f"  {name}: {full:.2f} s; {bare:.2f} s without checksums ({full / bare - 1:+.0%})")
