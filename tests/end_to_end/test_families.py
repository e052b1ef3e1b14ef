"""The published families through the command line."""

import json

import pytest
from family_support import CONFIGS, LARGEST, save_with_transformers, write_config
from hub_support import write_tokenizer
from peer_support import reference, their_logits
from serve_support import serving
from support import finish, losses, records, run, start, write_lines
from text_support import byte_tokenizer

pytestmark = pytest.mark.extended


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n == "deepseek_v3" else pytest.mark.long) for n in LARGEST],
)
def test_the_largest_model_is_planned_with_transformers_count_of_weights(name):
    import torch
    import transformers

    folder = write_config(LARGEST[name] | {"model_type": name})
    flags = "--mode=inspect", "--model=hf.Finetune", f"--fdl.pretrained={folder}"
    mesh = {"fsdp": -1, "expert": 16 if name in ("gpt_oss", "deepseek_v3") else 1}
    flags += "--num_devices=256", "--fdl.batch_size=256", f"--fdl.mesh={mesh}"
    with open("log", "w") as log:
        facts = json.loads(finish(start(*flags, "--output_format=json", stderr=log)))
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config)
    biases = [x for key, x in model.named_buffers() if key.endswith("correction_bias")]
    assert facts["parameters"] == sum(x.numel() for x in (*model.parameters(), *biases))
    assert facts["fits"]["h200"], facts["bytes"]


@pytest.mark.long
@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v3"])
def test_it_is_verified_tuned_over_int8_in_a_pipeline_decoded_served_and_exported(name):
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention"] * 2}
    config = CONFIGS[name] | ({"first_k_dense_replace": 0} if name == "deepseek_v3" else layers)
    folder = write_tokenizer(save_with_transformers(config), tokenizer := byte_tokenizer(None, ()))
    data = write_lines("a.jsonl", [{"text": "the same line, again and again"}] * 64)
    knobs = {"pretrained": folder, "train_files": data, "eval_files": data, "seq_len": 32}
    knobs |= {"dtype": "float32", "num_train_steps": 20, "learning_rate": 0.01, "warmup_steps": 1}
    knobs |= {"summary_interval_steps": 1}
    flags = "--model=hf.Finetune", *(f"--fdl.{knob}={value}" for knob, value in knobs.items())
    assert "FAIL" not in run(*flags, "--mode=verify")
    lora = "--fdl.lora_rank=4", "--fdl.frozen_dtype=int8", "--fdl.mesh={stage: 2}"
    run(*flags, *lora, "--job_log_dir=job", "--eval_on_test", devices=2)
    assert losses("job")[-1] < losses("job")[0] - 0.5
    tuned = "--model=hf.Finetune", "--job_log_dir=job", "--fdl.mesh={data: 1}"
    run(*tuned, "--mode=decode_once", "--fdl.prompts=the same line, ag", "--fdl.max_new_tokens=12")
    run(*tuned, "--mode=export", "--output_dir=tuned")
    [row], prompt = records("job", "decoder", 20), tokenizer.encode("the same line, ag")
    logits = their_logits(reference("tuned"), [prompt + row["tokens"]])[0, len(prompt) - 1 : -1]
    assert logits[:, :257].argmax(-1).tolist() == row["tokens"]
    with serving(*tuned, "--fdl.decode_slots=2", "--fdl.page_size=4") as server:
        request = {"prompt": "the same line, ag", "max_tokens": 12, "temperature": 0}
        [choice] = server.http.post("/v1/completions", json=request).json()["choices"]
    assert choice["text"] == row["text"]
