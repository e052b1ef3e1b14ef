"""Real models from the hub, through the command line, against Transformers."""

import functools
import math
import pathlib

import numpy as np
import pytest
from meshloop.trainer.core.protocols import Assets
from meshloop.trainer.data.io.sources import pydoc_text
from meshloop.trainer.hub.assets import load_tokenizer
from peer_support import (
    GPT2,
    SMOLLM,
    assert_close,
    our_logits,
    reference,
    their_logits,
    their_loss_sum,
)
from support import losses, metrics, read_lines, records, run, write_lines
from text_support import batches, dataset, segments

pytestmark = pytest.mark.extended

TEXT = pydoc_text(held_out=True)
PROMPTS = [
    "Hello",
    "The capital of France is",
    "1, 2, 3, 1, 2, 3, 1,",
    TEXT[:150],
    TEXT[:260],
    TEXT[:150],
]


@functools.cache
def tokenizer_of(name):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(name)


def pretrained(mode, name, job, devices=1, **knobs):
    flags = [f"--fdl.{knob}={value}" for knob, value in ({"dtype": "float32"} | knobs).items()]
    run(
        f"--mode={mode}",
        "--model=hf.Pretrained",
        f"--fdl.pretrained={name}",
        f"--job_log_dir={job}",
        *flags,
        devices=devices,
    )


@pytest.mark.parametrize("name", [GPT2, "distilbert/distilgpt2", SMOLLM])
def test_logits(name):
    tokens = np.array([tokenizer_of(name)(TEXT[:400]).input_ids])
    assert_close(our_logits(tokens, pretrained=name), their_logits(reference(name), tokens))


@pytest.mark.parametrize("name", [GPT2, pytest.param(SMOLLM, marks=pytest.mark.long)])
def test_greedy_and_beam_tokens(name):
    rows = [{"prompt": prompt, "max_new_tokens": 14 + 2 * n} for n, prompt in enumerate(PROMPTS)]
    rows += [{"prompt": prompt, "max_new_tokens": 10, "num_beams": 3} for prompt in PROMPTS[:4]]
    # With a full stop as the ending, beams finish at different lengths.
    ending = tokenizer_of(name)(".").input_ids
    rows += [
        {"prompt": prompt, "max_new_tokens": 16, "num_beams": 4, "eos_ids": ending}
        for prompt in PROMPTS[:2]
    ]
    rows += [{"prompt": PROMPTS[2], "max_new_tokens": 12, "repetition_penalty": 1.5}]
    model, expected = reference(name), []
    for row in rows:
        inputs = tokenizer_of(name)(row["prompt"], return_tensors="pt")
        options = {
            {"eos_ids": "eos_token_id"}.get(key, key): row[key] for key in row.keys() - {"prompt"}
        }
        expected.append(
            model.generate(**inputs, do_sample=False, **options)[
                0, inputs.input_ids.shape[1] :
            ].tolist()
        )
    setups = {
        "batched": {},
        "alone_cold": {
            "decode_slots": 1,
            "prefix_cache": False,
            "decode_files": write_lines("few.jsonl", rows[:7]),
        },
        "starved": {"num_pages": 9, "speculative_tokens": 3, "decode_slots": 4},
        "pmap": {"mesh": None, "devices": 2, "decode_slots": 4},
        "tensor": {"mesh": {"tensor": 3}, "devices": 3, "decode_slots": 8},
    }
    for job, knobs in setups.items():
        pretrained("decode", name, job, **{"decode_files": write_lines("all.jsonl", rows)} | knobs)
        assert [row["tokens"] for row in records(job, "decoder", 0)] == expected[
            : 7 if job == "alone_cold" else None
        ], job


def test_chat_rows_follow_the_models_template():
    name = f"{SMOLLM}-Instruct"
    chat = [
        {"role": role, "content": text}
        for role, text in [
            ("user", "Hi!"),
            ("assistant", "Hello."),
            ("user", "2+2?"),
            ("assistant", "4"),
        ]
    ]
    data = dataset(
        write_lines("chat.jsonl", [{"messages": chat}]), load_tokenizer(name, Assets()), seq_len=128
    )
    [(inputs, scored)] = segments(batches(data))
    assert inputs == tokenizer_of(name).apply_chat_template(chat)["input_ids"][:-1]
    assert tokenizer_of(name).decode(scored) == "Hello.<|im_end|>4<|im_end|>"

    pretrained(
        "decode_once",
        name,
        "job",
        decode_files=write_lines("ask.jsonl", [{"messages": chat[:1]}]),
        max_new_tokens=30,
    )
    prompt = tokenizer_of(name).apply_chat_template(
        chat[:1], add_generation_prompt=True, return_tensors="pt"
    )
    expected = reference(name).generate(**prompt, max_new_tokens=30)[
        0, prompt["input_ids"].shape[1] :
    ]
    [result] = records("job", "decoder", 0)
    assert (result["tokens"], result["finish_reason"]) == (expected.tolist(), "stop")


@pytest.fixture
def wikitext(data_dir):
    return pathlib.Path(data_dir, "wikitext2_test.txt").read_text()


def test_wikitext_windows_and_bfloat16(wikitext):
    pathlib.Path("part.txt").write_text(wikitext[:10_000], newline="\r\n")
    ids, model = tokenizer_of(GPT2)(wikitext[:10_000]).input_ids, reference(GPT2)
    total = sum(their_loss_sum(model, ids[at : at + 1025]) for at in range(0, len(ids) - 1, 1024))
    for dtype, tolerance in (("auto", 1e-5), ("bfloat16", 5e-3)):
        pretrained("eval", GPT2, dtype, eval_files="part.txt", dtype=dtype)
        [row] = metrics(dtype, "eval_test_validation")
        print(dtype, row["loss"], "Transformers", total / (len(ids) - 1))
        assert row["weight"] == len(ids) - 1
        assert row["loss"] == pytest.approx(total / (len(ids) - 1), rel=tolerance)


@pytest.mark.long
def test_lambada_rows(data_dir):
    texts = [row["text"] for row in read_lines(f"{data_dir}/lambada_test.jsonl")[:30]]
    rows = [
        {"prompt": text[: text.rindex(" ")], "completion": text[text.rindex(" ") :]}
        for text in texts
    ]
    pretrained("eval", GPT2, "job", eval_files=write_lines("a.jsonl", rows))
    model = reference(GPT2)
    for text, row, ours in zip(texts, rows, records("job", "eval", 0), strict=True):
        ids = tokenizer_of(GPT2)(text).input_ids
        first = len(tokenizer_of(GPT2)(row["prompt"]).input_ids)
        assert ours["loss"] * ours["weight"] == pytest.approx(
            their_loss_sum(model, ids, first), abs=1e-3
        )
        assert ours["exact_match"] == (
            their_logits(model, [ids])[0, first - 1 : -1].argmax(-1).tolist() == ids[first:]
        )


@pytest.mark.long
def test_int8_raises_perplexity_through_the_cache_by_under_two_percent(wikitext):
    ids = tokenizer_of(SMOLLM)(wikitext[:30_000]).input_ids
    windows = [ids[at : at + 1024] for at in range(0, 4096, 1024)]
    path = write_lines("a.jsonl", [{"prompt": window} for window in windows])
    model = reference(SMOLLM)
    exact = math.exp(sum(their_loss_sum(model, window) for window in windows) / (4 * 1023))
    for knob, value in [
        ("kv_cache_dtype", "int8"),
        ("kv_cache_dtype", "int8_static"),
        ("weight_dtype", "int8"),
    ]:
        job = f"{knob}_{value}"
        pretrained(
            "decode",
            SMOLLM,
            job,
            decode_files=path,
            max_new_tokens=0,
            prompt_logprobs=True,
            **{knob: value},
        )
        perplexity = math.exp(
            -np.mean([row["prompt_logprobs"][1:] for row in records(job, "decoder", 0)])
        )
        print(job, perplexity, "Transformers", exact)
        assert perplexity == pytest.approx(exact, rel=0.02)


@pytest.mark.long
def test_the_engine_keeps_a_lora_tunes_gain_in_bfloat16_and_int8(data_dir):
    rows = read_lines(f"{data_dir}/gsm8k_train.jsonl")
    texts = [{"text": f"{row['question']}\n{row['answer']}"} for row in rows]
    knobs = {"pretrained": SMOLLM, "dtype": "bfloat16", "seq_len": 512, "batch_size": 1}
    knobs |= {"eval_files": write_lines("test.jsonl", texts[:8]), "warmup_steps": 1}
    knobs |= {"train_files": write_lines("train.jsonl", texts[8:])}
    knobs |= {"decode_files": write_lines("ask.jsonl", [{"prompt": t["text"]} for t in texts[:8]])}
    knobs |= {"max_new_tokens": 0, "prompt_logprobs": True}
    flags = [f"--fdl.{name}={value}" for name, value in knobs.items()]
    tuned = "--model=hf.Finetune", "--job_log_dir=tuned", *flags
    base = "--model=hf.Pretrained", "--job_log_dir=base", *flags
    run(*tuned, "--fdl.lora_rank=4", "--fdl.num_train_steps=10", "--eval_on_test")
    run(*base, "--mode=eval")
    [before], [after] = (losses(job, "eval_test_validation") for job in ("base", "tuned"))

    def engine_loss(command, job, step, weight_dtype):
        run(*command, "--mode=decode_once", f"--fdl.weight_dtype={weight_dtype}")
        return -np.mean(
            [x for r in records(job, "decoder", step) for x in r["prompt_logprobs"][1:]]
        )

    for weight_dtype in ("auto", "int8"):
        untuned = engine_loss(base, "base", 0, weight_dtype)
        gain = untuned - engine_loss(tuned, "tuned", 10, weight_dtype)
        print(weight_dtype, "evaluated", before, after, "engine", untuned, untuned - gain)
        assert gain >= 0.95 * (before - after) > 0.01


@pytest.mark.long
def test_lora_on_gsm8k_lowers_the_loss_that_transformers_computes(data_dir):
    rows = read_lines(f"{data_dir}/gsm8k_test.jsonl")[:12]
    data = [
        f"--fdl.train_files={data_dir}/gsm8k_train.jsonl",
        f"--fdl.eval_files={write_lines('test.jsonl', rows)}",
    ]
    knobs = {
        "pretrained": SMOLLM,
        "lora_rank": 8,
        "seq_len": 512,
        "batch_size": 1,
        "num_train_steps": 10,
    }
    knobs |= {
        "warmup_steps": 1,
        "dtype": "float32",
        "columns": "{question: prompt, answer: completion}",
    }
    run(
        "--model=hf.Finetune",
        "--eval_on_test",
        *data,
        *(f"--fdl.{k}={v}" for k, v in knobs.items()),
    )
    run("--model=hf.Finetune", "--mode=export", "--output_dir=tuned")

    def their_loss(name):
        model, total, count = reference(name), 0, 0
        for row in rows:
            joint = tokenizer_of(name)(row["question"] + row["answer"])
            first = joint.char_to_token(len(row["question"]))
            total, count = (
                total + their_loss_sum(model, joint.input_ids, first),
                count + len(joint.input_ids) - first,
            )
        return total / count

    [tuned] = losses("runs/hf.Finetune", "eval_test_validation")
    before = their_loss(SMOLLM)
    after = their_loss("tuned")
    print("before", before, "after", tuned, "Transformers", after)
    assert tuned == pytest.approx(after, rel=1e-4)
    assert tuned < before - 0.05
