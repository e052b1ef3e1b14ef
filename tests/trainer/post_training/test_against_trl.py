"""Each loss and its gradient, beside TRL's or Transformers' on the same tokens."""

import json

import numpy as np
import pytest
import safetensors.numpy
from hub_support import edit_json, write_model
from meshloop.configs import hf
from meshloop.trainer.loops import sampler
from post_training_support import ONE_SGD_STEP, Lower, pair_rows, write_prompts
from support import losses, read_lines, records, write_lines

import meshloop

pytestmark = pytest.mark.extended
ON_THE_CPU = {"use_cpu": True, "bf16": False, "report_to": "none", "output_dir": "theirs"}
ON_THE_CPU |= {"gradient_checkpointing": False}


def load(folder, kind="CausalLM", **options):
    import transformers

    auto = getattr(transformers, f"AutoModelFor{kind}")
    return auto.from_pretrained(
        str(folder), dtype="float32", attn_implementation="eager", **options
    )


def tokenizer_of(folder):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(str(folder))


def second_step(kind, **knobs):
    """The first takes the model away from its reference. Returns the loss of the second."""
    knobs = ONE_SGD_STEP | {"num_train_steps": 2, "save_interval_steps": 1} | knobs
    meshloop.train_and_evaluate(kind(**knobs), job_log_dir="job")
    for step in (1, 2):
        meshloop.export(kind(), "job", output_dir=f"step{step}", restore_checkpoint_step=step)
    return losses("job")[1]


def assert_same_step(ours, theirs, model, rate):
    """With plain SGD, the gradient is the change in the weights over the rate."""
    theirs.backward()
    assert ours == pytest.approx(theirs.item(), rel=1e-4, abs=1e-6)
    before, after = (safetensors.numpy.load_file(f"step{n}/model.safetensors") for n in (1, 2))
    gradients = {name: x.grad.numpy() for name, x in model.named_parameters()}
    largest = max(abs(x).max() for x in gradients.values())
    assert gradients.keys() == before.keys() and largest > 1e-3
    for name, gradient in gradients.items():
        moved = (before[name] - after[name]) / rate
        np.testing.assert_allclose(moved, gradient, rtol=0, atol=1e-4 * largest, err_msg=name)


def whole_batch(trainer):
    return trainer.data_collator(list(trainer.train_dataset))


@pytest.mark.parametrize(
    "ours, theirs", [("sigmoid", "sigmoid"), ("ipo", "ipo"), ("length_normalized", "sigmoid_norm")]
)
def test_dpo(ours, theirs):
    import datasets
    import trl

    base, rows, rate = (
        write_model(num_hidden_layers=2),
        pair_rows(7),
        0.003 if ours == "ipo" else 0.1,
    )
    knobs = {
        "train_files": write_lines("pairs.jsonl", rows),
        "batch_size": 7,
        "learning_rate": rate,
    }
    loss = second_step(hf.DPO, pretrained=str(base), dpo_loss=ours, dpo_beta=0.3, **knobs)
    trainer = trl.DPOTrainer(
        load("step1"),
        load(base),
        trl.DPOConfig(**ON_THE_CPU, beta=0.3, loss_type=theirs),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer_of(base),
    )
    assert_same_step(
        loss, trainer.compute_loss(trainer.model, whole_batch(trainer)), trainer.model, rate
    )


@pytest.mark.parametrize("chat", [False, True])
def test_a_reward_model(chat):
    import datasets
    import trl

    rows = pair_rows(7, chat=chat)
    rows = rows if chat else [row | {"margin": n / 4} for n, row in enumerate(rows)]
    knobs = {"train_files": write_lines("pairs.jsonl", rows), "batch_size": 7, "learning_rate": 0.1}
    loss = second_step(hf.RewardModel, pretrained=str(write_model()), **knobs)
    trainer = trl.RewardTrainer(
        load("step1", "SequenceClassification"),
        trl.RewardConfig(**ON_THE_CPU),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer_of("step1"),
    )
    assert_same_step(
        loss, trainer.compute_loss(trainer.model, whole_batch(trainer)), trainer.model, 0.1
    )


def labelled_texts():
    return [{"text": x["prompt"], "label": "xyz"[n % 3]} for n, x in enumerate(pair_rows(9))]


def test_a_classifier():
    import torch

    rows = labelled_texts()
    knobs = {"train_files": write_lines("texts.jsonl", rows), "batch_size": 9, "learning_rate": 0.1}
    loss = second_step(hf.Classifier, pretrained=str(write_model()), **knobs)
    model = load("step1", "SequenceClassification")
    inputs = tokenizer_of("step1")([x["text"] for x in rows], padding=True, return_tensors="pt")
    labels = torch.tensor([model.config.label2id[x["label"]] for x in rows])
    assert_same_step(loss, model(**inputs, labels=labels).loss, model, 0.1)


def test_a_classifiers_adapter_goes_both_ways_with_peft():
    import peft
    import torch

    rows, base = labelled_texts(), write_model(tie_word_embeddings=True)
    path = write_lines("texts.jsonl", rows)
    knobs = ONE_SGD_STEP | {"lora_rank": 2, "num_train_steps": 3, "learning_rate": 0.3}
    experiment = hf.Classifier(**knobs, pretrained=str(base), train_files=path, eval_files=path)
    meshloop.train_and_evaluate(experiment, "job", eval_on_test=True)
    meshloop.export(hf.Classifier(), "job", output_dir="adapter", export_adapter=True)

    tokenizer, names = (
        tokenizer_of("adapter"),
        json.loads((base / "../adapter/labels.json").read_text()),
    )
    bare = load(base, "SequenceClassification", **names, pad_token_id=tokenizer.pad_token_id)
    model = peft.PeftModel.from_pretrained(bare, "adapter").eval()
    with torch.no_grad():
        logits = model(
            **tokenizer([x["text"] for x in rows], padding=True, return_tensors="pt")
        ).logits
    expected = logits.softmax(-1).max(-1).values.tolist()
    assert [x["probability"] for x in records("job", "eval", 3)] == pytest.approx(
        expected, abs=1e-4
    )

    model.save_pretrained("theirs")
    meshloop.infer(hf.Classifier(pretrained="theirs", eval_files=path), "back")
    found = [x["logits"] for x in read_lines("back/output/validation/predict_0.jsonl")]
    np.testing.assert_allclose(found, logits, atol=1e-4)


@pytest.mark.parametrize("share", [0.0, 0.3, 1.0])
def test_distillation(share):
    import torch
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    rows = [{"prompt": x["prompt"], "completion": x["chosen"]} for x in pair_rows(4)]
    teacher = write_model("teacher", std=0.3, num_hidden_layers=2)
    knobs = {"train_files": write_lines("rows.jsonl", rows), "batch_size": 4, "packing": False}
    knobs |= {"distill_temperature": 2, "distill_reverse_share": share, "learning_rate": 0.1}
    loss = second_step(hf.Distill, pretrained=str(write_model()), teacher=str(teacher), **knobs)

    tokenizer, models = tokenizer_of(teacher), (load("step1"), load(teacher).requires_grad_(False))
    hidden = [[], []]
    for row in rows:
        ids = torch.tensor([tokenizer.encode(row["prompt"] + row["completion"])])
        for states, model in zip(hidden, models, strict=True):
            states.append(model.model(ids).last_hidden_state[:, len(row["prompt"]) - 1 :])
    hidden = [torch.cat(states, 1) for states in hidden]
    heads, mask = (model.lm_head.weight for model in models), torch.ones(hidden[0].shape[:2])
    theirs = _chunked_divergence_loss(*hidden, *heads, mask, share, temperature=2.0)[0]
    assert_same_step(loss, theirs, models[0], 0.1)


@pytest.mark.parametrize(
    "normalization, loss_type, scale, kl_weight",
    [
        ("token", "dapo", "group", 0),
        ("sequence", "grpo", "batch", 0.2),
        ("constant", "dr_grpo", "none", 0.2),
    ],
)
def test_grpo(monkeypatch, normalization, loss_type, scale, kl_weight):
    """TRL gets our answers, and computes their rewards, advantages, reference and loss itself.
    Both take older log-probabilities than the true ones, so that some tokens are clipped."""
    import datasets
    import torch
    import trl

    base, sampled, sample = write_model(), [], sampler.Sampler.__call__
    edit_json(base / "generation_config.json", eos_token_id=list(range(200, 257)))

    def recorded(self, *arguments):
        sampled[:] = sample(self, *arguments)
        for answer in (answer for group in sampled for answer in group):
            answer["logprobs"] = [x + 0.4 * np.sin(99 * x) for x in answer["logprobs"]]
        return sampled

    class Sparse(Lower):
        def reward(self, row, text):
            return 1.0 if row["id"] == "p1" else super().reward(row, text)

    monkeypatch.setattr(sampler.Sampler, "__call__", recorded)
    knobs = {"loss_normalization": normalization, "advantage_scale": scale, "kl_weight": kl_weight}
    knobs |= {"temperature": 0.6, "clip_high": 0.28, "batch_size": 3, "learning_rate": 0.1}
    loss = second_step(Sparse, pretrained=str(base), train_files=write_prompts(3), **knobs)

    answers, tokenizer = [answer for group in sampled for answer in group], tokenizer_of(base)
    rows = [{"prompt": answer["prompt"]} for answer in answers]
    config = trl.GRPOConfig(
        **ON_THE_CPU,
        per_device_train_batch_size=12,
        num_generations=4,
        max_completion_length=6,
        temperature=0.6,
        epsilon_high=0.28,
        beta=kl_weight,
        loss_type=loss_type,
        scale_rewards=scale,
    )
    trainer = trl.GRPOTrainer(
        load("step1"),
        lambda **_: [answer["reward"] for answer in answers],
        config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        rollout_func=lambda prompts, trainer: {
            "prompt_ids": [tokenizer.encode(prompt) for prompt in prompts],
            "completion_ids": [answer["tokens"] for answer in answers],
            "logprobs": None,
        },
    )
    if kl_weight:
        trainer.ref_model.load_state_dict(load(base).state_dict())
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer._generate_and_score_completions(rows)
    older = [torch.tensor(answer["logprobs"], dtype=torch.float32) for answer in answers]
    inputs["old_per_token_logps"] = torch.nn.utils.rnn.pad_sequence(older, batch_first=True)
    assert len({len(x) for x in older}) > 2
    assert_same_step(loss, trainer.compute_loss(trainer.model, inputs), trainer.model, 0.1)
