"""T5 and BERT through the command line."""

import json

import pytest
from encoder_support import (
    BERT,
    FLAN,
    LARGEST_WITH_ENCODERS,
    load_with_transformers,
    save_with_transformers,
    texts,
)
from family_support import write_config
from serve_support import serving
from support import finish, losses, records, run, start, write_lines

pytestmark = [pytest.mark.extended, pytest.mark.long]


def finetune(folder, rows, **knobs):
    data = write_lines("a.jsonl", rows)
    knobs |= {"pretrained": folder, "train_files": data, "eval_files": data, "dtype": "float32"}
    knobs |= {"learning_rate": 0.01, "warmup_steps": 1, "summary_interval_steps": 1}
    return "--model=hf.Finetune", *(f"--fdl.{knob}={value}" for knob, value in knobs.items())


@pytest.mark.parametrize("name", LARGEST_WITH_ENCODERS)
def test_the_largest_model_is_planned(name):
    folder = write_config(LARGEST_WITH_ENCODERS[name])
    flags = "--mode=inspect", "--model=hf.Finetune", f"--fdl.pretrained={folder}"
    flags += "--num_devices=16", "--fdl.batch_size=64", "--fdl.mesh={fsdp: -1}"
    with open("log", "w") as log:
        facts = json.loads(finish(start(*flags, "--output_format=json", stderr=log)))
    # As Transformers counts them, with Flan's head apart.
    assert facts["parameters"] == {"t5": 11_135_332_352, "bert": 335_174_458}[name]
    assert facts["fits"]["h100"], facts["bytes"]


def test_t5_is_verified_tuned_decoded_served_and_exported():
    rows = [{"prompt": f"w{n} w80 w81", "completion": f"w{n + 20} w{n}"} for n in range(8)]
    flags = finetune(save_with_transformers(FLAN), rows, num_train_steps=120, dropout=0.01)
    assert "w0 w80 w81 </s>\u27e6 w20 w0" in run(*flags, "--mode=preview")
    assert "FAIL" not in run(*flags, "--mode=verify")
    run(*flags, "--job_log_dir=job", "--eval_on_test")
    assert all(row["exact_match"] for row in records("job", "eval", 120))
    tuned = "--model=hf.Finetune", "--job_log_dir=job", "--fdl.kv_cache_dtype=int8"
    run(*tuned, "--mode=decode_once", "--fdl.decode_files=a.jsonl", "--fdl.weight_dtype=int8")
    assert [row["text"] for row in records("job", "decoder", 120)] == [
        x["completion"] for x in rows
    ]
    with serving(*tuned, "--fdl.decode_slots=2", "--fdl.decode_context=64") as server:
        request = {"prompt": rows[5]["prompt"], "temperature": 0}
        reply = server.http.post("/v1/completions", json=request).json()
    assert reply["choices"][0]["text"] == rows[5]["completion"]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (4, 3)
    run(*tuned[:2], "--mode=export", "--output_dir=tuned")
    model, tokenizer = load_with_transformers("tuned")
    [tokens] = model.generate(tokenizer(rows[2]["prompt"], return_tensors="pt").input_ids)
    assert tokenizer.decode(tokens, skip_special_tokens=True) == rows[2]["completion"]


def test_bert_is_verified_and_tuned_over_int8_with_a_new_token():
    rows = [{"text": f"{text} NEW"} for text in texts(4, 9)] * 64
    flags = finetune(save_with_transformers(BERT), rows, num_train_steps=60, add_tokens="[NEW]")
    assert "[MASK]\u27e7" in run(*flags, "--mode=preview")
    assert "FAIL" not in run(*flags, "--mode=verify")
    lora = "--fdl.lora_rank=4", "--fdl.frozen_dtype=int8", "--fdl.dtype=bfloat16"
    run(*(x for x in flags if "dtype" not in x), *lora, "--job_log_dir=job", "--eval_on_test")
    assert losses("job", "eval_test_validation")[-1] < losses("job")[0] - 1
    assert len(records("job", "eval", 60)) == len(rows)
    run("--mode=export", "--job_log_dir=job", "--output_dir=tuned")
    assert "NEW" in load_with_transformers("tuned")[1].get_vocab()
    decoding = "--mode=decode_once", "--job_log_dir=job", "--fdl.prompts=w1"
    assert "An encoder generates no text" in run(*decoding, status=2)
