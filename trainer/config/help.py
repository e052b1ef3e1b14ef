"""Help on knobs: each one's description, and our equivalents of other trainers' settings."""

import ast
import functools
import inspect
import itertools
import textwrap

_BATCH = "batch_size counts the rows of a whole step, on all devices"
_OTHERS = {
    "per_device_train_batch_size per_device_eval_batch_size per_device_batch_size": _BATCH,
    "percore_batch_size micro_batch_size train_batch_size global_batch_size": _BATCH,
    "gradient_accumulation_steps accumulate_grad_batches": f"{_BATCH}, and microbatches splits it",
    "lr": "it is learning_rate",
    "max_steps steps max_iters train_steps": "it is num_train_steps",
    "num_train_epochs epochs max_epochs": "it is num_epochs",
    "lr_scheduler_type lr_scheduler": "it is schedule",
    "warmup_ratio warmup_iters": "warmup_steps counts the warm-up's steps",
    "max_grad_norm grad_clip gradient_clipping_threshold": "it is clip_norm",
    "optim": "it is optimizer",
    "adam_beta1 adam_beta2": "they are beta1 and beta2",
    "max_seq_length block_size max_target_length sequence_len cutoff_len": "it is seq_len",
    "max_length": "seq_len is a row's length, and max_new_tokens an output's",
    "max_tokens": "it is max_new_tokens",
    "do_sample": "a temperature above 0 samples",
    "bf16 fp16 torch_dtype": "dtype is auto, float32 or bfloat16",
    "gradient_checkpointing": "it is remat",
    "load_in_4bit load_in_8bit": "frozen_dtype is int4 or int8",
    "lora_r r": "it is lora_rank",
    "target_modules lora_target_modules": "it is lora_targets",
    "modules_to_save": "it is train_also",
    "model_name_or_path model_name base_model": "it is pretrained, a knob of hf.Finetune",
    "dataset dataset_name train_file data_path": "it is train_files",
    "val_set_size test_size": "it is eval_fraction",
    "beta": "it is dpo_beta in hf.DPO, and kl_weight in hf.GRPO",
    "num_generations": "it is group_size",
    "num_iterations": "it is updates_per_rollout",
    "max_completion_length": "it is max_new_tokens",
    "loss_type": "it is dpo_loss in hf.DPO, and loss_normalization in hf.GRPO",
    "logging_steps log_interval": "it is summary_interval_steps",
    "save_steps": "it is save_interval_steps",
    "eval_steps eval_interval": "it is eval_interval_steps",
    "save_total_limit": "it is save_max_to_keep",
    "load_best_model_at_end": "it is save_best",
    "metric_for_best_model": "it is best_metric",
    "report_to": "it is trackers",
    "output_dir": "the flag --job_log_dir names the job folder",
    "resume_from_checkpoint": "running the same command again resumes",
}


def instead_of(name: str) -> str | None:
    """A sentence that names our equivalent, if this is the name of another trainer's setting."""
    advice = next((text for names, text in _OTHERS.items() if name.lower() in names.split()), None)
    return advice and f"In meshloop, {advice}."


def sentence_for(cls: type, knob: str) -> str:
    """The string that follows the knob in the nearest class that has one."""
    return next(filter(None, (_sentences(base).get(knob) for base in cls.__mro__)), "")


@functools.cache
def _sentences(cls: type) -> dict[str, str]:
    try:
        [definition] = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
    except OSError, TypeError, SyntaxError:  # It has no source, as in a notebook.
        return {}
    found = {}
    for statement, following in itertools.pairwise(getattr(definition, "body", [])):
        match statement, following:
            case (
                ast.AnnAssign(ast.Name(name)) | ast.Assign([ast.Name(name)]),
                ast.Expr(ast.Constant(str(text))),
            ):
                found[name] = " ".join(text.split())
    return found
