"""Paxml's own trainer on synthetic data: GPT-2 blocks, unrolled, with Adam."""

import logging
import statistics
import sys
import tempfile

from common import options, report
from paxml import experiment_registry, main
from paxml.tasks.lm import model_params
from paxml.tasks.lm.params import lm_cloud
from praxis.layers import activations

args = options().parse_args()
rates = []


@experiment_registry.register
class Peer(model_params.TransformerLmSpmdAdafactor, lm_cloud.SyntheticDataset):
    NUM_LAYERS, MODEL_DIMS, VOCAB_SIZE = args.num_layers, args.model_dim, args.vocab_size
    DIMS_PER_HEAD, HIDDEN_DIMS = args.model_dim // args.num_heads, 4 * args.model_dim
    PERCORE_BATCH_SIZE, MAX_SEQ_LEN = args.batch_size, args.seq_len
    TRAINABLE_POSITION_EMB, TRAINABLE_PE_MAX_SEQ_LEN = True, args.seq_len
    FPROP_DTYPE, ACTIVATION_CLS = getattr(main.jax.numpy, args.dtype), activations.GELU
    SOFTMAX_CAP_LOGITS = ATTEN_LOGIT_CAP = 0.0
    PACKED_INPUT, ICI_MESH_SHAPE = False, [1, 1, 1]
    SUMMARY_INTERVAL_STEPS = 10**6

    def task(self) -> object:
        task = super().task()
        model_params.set_default_adam(task, 1e-3, 0.1)
        task.train.num_train_steps = max(args.warmup + args.steps + 1, 13)
        task.train.compute_steps_per_sec_interval_steps = args.warmup
        task.train.variable_norm_summary = False
        return task

    def datasets(self) -> list[object]:
        return super().datasets()[:1]


class Rates(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.msg == "steps/sec: %f":
            rates.append(record.args[0])


with tempfile.TemporaryDirectory() as folder:
    flags = [f"--job_log_dir={folder}", "--exp=Peer", "--noenable_checkpoint_saving"]
    main.jax.config.config_with_absl()
    main.FLAGS([sys.argv[0], *flags])
    main.logging.set_verbosity(main.logging.INFO)
    main.logging.get_absl_logger().addHandler(Rates())
    main.main(sys.argv[:1])
report(statistics.median(rates) * args.batch_size * args.seq_len)
