"""MaxText's own trainer on synthetic data: layers unrolled, nothing recomputed, and AdamW."""

import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile

from common import options, report

args = options().parse_args()
with tempfile.TemporaryDirectory() as folder:
    settings = {
        "run_name": "peer",
        "base_output_directory": folder,
        "metrics_file": f"{folder}/metrics.jsonl",
        "jax_cache_dir": f"{folder}/cache",
        "hardware": "cpu",
        "skip_jax_distributed_system": True,
        "enable_checkpointing": False,
        "enable_tensorboard": False,
        "dataset_type": "synthetic",
        "packing": False,
        "attention": "dot_product",
        "scan_layers": False,
        "remat_policy": "none",
        "enable_dropout": False,
        "dtype": args.dtype,
        "steps": args.warmup + args.steps,
        "base_num_decoder_layers": args.num_layers,
        "base_num_query_heads": args.num_heads,
        "base_num_kv_heads": args.num_heads,
        "head_dim": args.model_dim // args.num_heads,
        "base_emb_dim": args.model_dim,
        "base_mlp_dim": 4 * args.model_dim,
        "mlp_activations": '["gelu"]',
        "logits_via_embedding": True,
        "vocab_size": args.vocab_size,
        "max_target_length": args.seq_len,
        "max_prefill_predict_length": args.seq_len // 2,
        "per_device_batch_size": args.batch_size,
    }
    command = [sys.executable, "-m", "maxtext.trainers.pre_train.train"]
    command += [f"{name}={value}" for name, value in settings.items()]
    # The first keeps it away from Google Cloud's services.
    offline = {"DECOUPLE_GCLOUD": "TRUE", "NO_GCE_CHECK": "true", "TPU_SKIP_MDS_QUERY": "1"}
    subprocess.run(
        command, env=os.environ | offline | {"JAX_PLATFORMS": "cpu"}, check=True, stdout=sys.stderr
    )
    rows = map(json.loads, pathlib.Path(settings["metrics_file"]).read_text().splitlines())
seconds = [row["perf/step_time_seconds"] for row in rows][args.warmup : -1]
report(args.batch_size * args.seq_len / statistics.median(seconds))
