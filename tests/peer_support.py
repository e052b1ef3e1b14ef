"""Transformers, as the reference that the extended tests compare against."""

import time

import jax
import numpy as np
from meshloop.configs import hf
from meshloop.trainer.config.runtime import make_runtime
from meshloop.trainer.job.folder import Job, Launch
from meshloop.trainer.loops.follow import open_weights
from support import logits_of

GPT2, SMOLLM = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"


def reference(name, dtype="float32", **options):
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, attn_implementation="eager", output_loading_info=True, **options
    )
    assert not any(report[kind] for kind in ("missing_keys", "mismatched_keys"))
    return model.eval()


def their_logits(model, tokens):
    import torch

    with torch.no_grad():
        return model(torch.tensor(np.asarray(tokens))).logits


def their_loss_sum(model, ids, first_scored=1):
    import torch

    logits = their_logits(model, [ids[:-1]])[0, first_scored - 1 :]
    return torch.nn.functional.cross_entropy(
        logits, torch.tensor(ids[first_scored:]), reduction="sum"
    ).item()


def open_pretrained(job="no_job", **knobs):
    experiment = hf.Pretrained(**{"dtype": "float32", "mesh": {"fsdp": -1}} | knobs)
    session, weights = open_weights(
        experiment, Launch(job=Job(job), runtime=make_runtime(), started_at=time.time())
    )
    return session.task.model, weights.params


def our_logits(tokens, job="no_job", **knobs):
    model, params = open_pretrained(job, **knobs)
    return jax.jit(lambda params: logits_of(model, params, tokens))(params)


def assert_close(ours, theirs):
    """Within 1e-4 of the largest logit."""
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(np.asarray(theirs)).max())
