"""Folders mean what they mean to Transformers, on the way in and on the way out."""

import json
import os
import pathlib
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
import safetensors.numpy
import transformers
from hub_support import edit_json, write_model, write_tokenizer
from meshloop.configs import hf
from meshloop.trainer.data.text.tokenizers import from_spec
from meshloop.trainer.hub import folder as hub_folder
from meshloop.trainer.hub import tokenizer as hub_tokenizer
from meshloop.trainer.inference import grammar
from support import ROOT, Tiny, records, write_lines
from text_support import CHATML, byte_tokenizer
from text_support import hub_tokenizer as trained_tokenizer

import meshloop
from meshloop import UserError

TEXTS = ["hi</s>\nyo</s>\nok", " hi there", "a<think>b</think>c"]
QUICK = {"mesh": {"fsdp": 2, "tensor": 2}, "dtype": "float32", "seq_len": 32, "batch_size": 2}


def read(name, add_bos=None):
    return from_spec(hub_tokenizer.read(str(name), add_bos))


def assert_as_transformers(ours, folder):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        assert [*ours.prefix, *ours.encode(text), *ours.suffix] == theirs.encode(text)
    assert ours.eos_ids[0] == theirs.eos_token_id


def loss_of(pretrained, **knobs):
    data = write_lines("a.jsonl", [{"text": "the tide comes in twice a day"}])
    experiment = hf.Pretrained(pretrained=pretrained, eval_files=data, **QUICK | knobs)
    return meshloop.evaluate(experiment, "scored")["validation"][0]["loss"]


def test_added_tokens_in_the_settings_count():
    folder = write_tokenizer("t", byte_tokenizer(None))
    added = {"259": {"content": "<think>"}, "260": {"content": "</think>"}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added)
    assert len(read(folder).encode(TEXTS[2])) == 5
    assert_as_transformers(read(folder), folder)


def test_a_tokenizer_class_brings_its_own_eos_and_pipeline():
    folder = write_tokenizer("gpt2", byte_tokenizer(None))
    (folder / "tokenizer_config.json").write_text('\ufeff{"tokenizer_class": "GPT2Tokenizer"}')
    assert read(folder).named_tokens["eos_token"] == "<|endoftext|>"

    as_written = trained_tokenizer("sentencepiece")
    folder = write_tokenizer("llama", as_written)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", legacy=False)
    assert read(folder).encode(TEXTS[0]) != as_written.encode(TEXTS[0])
    assert_as_transformers(read(folder), folder)


def test_a_folders_code_is_never_run():
    folder = write_model()
    (folder / "evil.py").write_text("open('ran', 'w')\nclass Evil: pass")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "evil.Evil"})
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "evil.Evil"]})
    assert loss_of(folder) > 0
    assert not os.path.exists("ran")


def test_only_hub_jobs_load_transformers_and_none_loads_pytorch():
    os.makedirs("fake/torch")
    pathlib.Path("fake/torch/__init__.py").write_text("raise SystemExit('PyTorch was loaded')")
    environment = os.environ | {"PYTHONPATH": "fake"}
    for flags in (
        ["--model=lm.Quickstart"],
        ["--model=hf.Pretrained", f"--fdl.pretrained={write_model()}"],
    ):
        command = [sys.executable, "-Ximporttime", ROOT / "main.py", "--mode=inspect", *flags]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-500:]
        assert ("transformers" in result.stderr) == (len(flags) == 2)


@pytest.mark.parametrize("specials", [["</s>"], []])
def test_a_bare_tokenizer_json_gets_a_stated_eos_and_can_be_served(specials, capsys):
    described = json.loads(byte_tokenizer(None, specials).hub_files()["tokenizer.json"])
    described["added_tokens"][0]["content"] = "<pad>"
    os.mkdir("bare")
    pathlib.Path("bare/tokenizer.json").write_text(json.dumps(described))
    for name in ("bare", "bare/tokenizer.json"):
        tokenizer = read(Tiny(tokenizer=name).tokenizer)
        assert tokenizer.eos_texts == (specials or ["<|endoftext|>"])
        assert tokenizer.eos_texts[0] in capsys.readouterr().err
        assert grammar.vocabulary(tokenizer).eos_token == tokenizer.eos_ids[0]
    stored_without_one = from_spec(
        {"kind": "hub", "files": {"tokenizer.json": json.dumps(described)}}
    )
    assert grammar.grammar_for({"type": "integer"}, stored_without_one).allowed().any()


def test_a_tokenizer_with_another_vocabulary_is_refused():
    model = write_model(tokenizer=trained_tokenizer())
    for other in (write_tokenizer("other", byte_tokenizer(CHATML)), "byte"):
        with pytest.raises(UserError, match=r"another vocabulary.*token 2 is"):
            meshloop.Predictor("hf.Pretrained", pretrained=model, tokenizer=other)
    same = write_tokenizer("same", trained_tokenizer(template=CHATML))
    assert loss_of(model, tokenizer=same) == loss_of(model)


def test_windows_may_differ_by_layer():
    kinds = ["full_attention", "sliding_attention"]
    model = write_model(
        model_type="mistral", num_hidden_layers=2, sliding_window=4, layer_types=kinds
    )
    assert [x.attention.window for x in hf.Pretrained(pretrained=model).blocks()] == [None, 4]


def test_tied_embeddings_may_be_stored_as_the_head_alone():
    model = write_model(tie_word_embeddings=True)
    expected, tensors = loss_of(model), safetensors.numpy.load_file(model / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    safetensors.numpy.save_file(tensors, model / "model.safetensors")
    assert loss_of(model) == expected


def test_the_shards_that_the_index_names_are_downloaded(monkeypatch):
    remote, local = write_model("remote"), pathlib.Path("local").absolute()
    (remote / "model.safetensors").rename(remote / "part[1].safetensors")
    edit_json(remote / "model.safetensors.index.json", weight_map={"a": "part[1].safetensors"})
    local.mkdir()

    def download(name, allow_patterns):
        names = huggingface_hub.utils.filter_repo_objects(
            os.listdir(remote), allow_patterns=allow_patterns
        )
        for file in names:
            shutil.copy(remote / file, local)
        return local

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    [shard] = hub_folder.weight_files("someone/odd-shards")
    assert shard.exists()


def test_an_export_keeps_the_settings_and_files_of_its_source():
    model = write_model(tokenizer=byte_tokenizer(None, ["<s>"], bos_token="<s>"))
    edit_json(model / "generation_config.json", do_sample=True, temperature=0.6)
    (model / "tokenizer.model").write_bytes(b"\xff\0pieces")
    data = write_lines("a.jsonl", [{"text": "the tide comes in twice a day"}])
    knobs = {"train_files": data, "eval_files": data, "num_train_steps": 0, "add_bos": True}
    tuned = hf.Finetune(pretrained=model, **knobs, **QUICK)
    meshloop.train_and_evaluate(tuned, "job")
    shutil.rmtree(model)
    expected = meshloop.evaluate(tuned, "job")["validation"][0]["loss"]
    meshloop.export(tuned, "job", output_dir="out")
    assert loss_of("out") == pytest.approx(expected, abs=1e-6)
    assert read("out").prefix == (257,)
    assert_as_transformers(read("out"), "out")
    assert transformers.GenerationConfig.from_pretrained("out").temperature == 0.6
    assert pathlib.Path("out/tokenizer.model").read_bytes() == b"\xff\0pieces"
    assert len({os.stat(path).st_mode for path in pathlib.Path("out").iterdir()}) == 1


def test_a_base_model_stops_at_the_marker_that_it_learned_and_so_does_its_export():
    template = CHATML.replace("{{ m.content }}", " {{ m.content }}")
    model = write_model(tokenizer=byte_tokenizer(template), std=0.02)
    question = [{"role": "user", "content": "sky is"}]
    rows = [{"messages": [*question, {"role": "assistant", "content": "blue"}] * 2}]
    asked = [{"messages": question, "prompt": "sky is"}]
    text = "<|im_start|>user\n sky is<|im_end|>\n<|im_start|>assistant\n"
    asked += [{"prompt": text, "stop": "<|im_end|>"}]
    files = {
        "train_files": write_lines("a.jsonl", rows),
        "decode_files": write_lines("b.jsonl", asked),
    }
    knobs = {"num_train_steps": 60, "learning_rate": 1e-2, "seq_len": 64, "max_new_tokens": 12}
    tuned = hf.Finetune(pretrained=model, **files, **QUICK | knobs)
    meshloop.train_and_evaluate(tuned, "job", decode_during_train=True)
    answers = [(row["text"], row["finish_reason"]) for row in records("job", "decoder", 60)]
    assert answers == [("blue", "stop"), (" blue", "stop")]
    meshloop.export(tuned, "job", output_dir="out")
    assert transformers.GenerationConfig.from_pretrained("out").eos_token_id == [256, 258]
