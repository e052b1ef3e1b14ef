"""Datasets and small trained tokenizers, for the tests of data and decoding."""

import functools
import itertools
import json

import tokenizers
from meshloop.trainer.config.runtime import make_runtime
from meshloop.trainer.data.io.sources import Source, pydoc_text
from meshloop.trainer.data.text.dataset import TextDataset
from meshloop.trainer.data.text.tokenizers import from_spec
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

BYTES = from_spec({"kind": "byte"})
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@functools.cache
def _trained(style):
    specials = ["<s>", "</s>"]
    if style == "byte_level":
        core = tokenizers.Tokenizer(models.BPE())
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:  # As Llama 2's SentencePiece model is converted: no words, a leading space, and a BOS.
        core = tokenizers.Tokenizer(models.BPE(byte_fallback=True))
        core.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
        steps = [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
        core.decoder, alphabet = decoders.Sequence(steps), []
        specials += [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(pydoc_text(held_out=True).splitlines(), trainer)
    described = json.loads(core.to_str())
    del described["added_tokens"][2:]
    return json.dumps(described)


def hub_tokenizer(style="byte_level", template=TEMPLATE, add_bos=None):
    settings = {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "pad_token": "</s>",
        "chat_template": template,
    }
    files = {"tokenizer.json": _trained(style), "tokenizer_config.json": json.dumps(settings)}
    return from_spec({"kind": "hub", "files": files, "add_bos": add_bos})


def dataset(files, tokenizer=BYTES, source=None, **options):
    settings = {"name": "data", "batch_size": 4, "seq_len": 32, "vocab_size": tokenizer.vocab_size}
    origin = Source(knob="files", files=files, **source or {})
    made = TextDataset(source=origin, tokenizer=tokenizer, **settings | options)
    made.prepare(make_runtime())
    return made


def batches(data, count=None, start=0):
    return list(itertools.islice(data.batches(start, range(data.batch_size)), count))


def segments(found):
    """(inputs, targets with a loss) of each segment of each row."""
    result = []
    for batch in found:
        ids = batch.get("segment_ids", batch["weights"] > 0)
        for row in range(len(ids)):
            for segment in sorted(set(ids[row].tolist()) - {0}):
                inside = ids[row] == segment
                scored = inside & (batch["weights"][row] > 0)
                result.append(
                    (batch["inputs"][row, inside].tolist(), batch["targets"][row, scored].tolist())
                )
    return result


def byte_tokenizer(template, special=("<|im_start|>", "<|im_end|>"), added=(), **settings):
    """One token for each byte, and then the given ones."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(models.BPE({piece: n for n, piece in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|endoftext|>",
    } | settings
    core.add_special_tokens(["<|endoftext|>", *special])
    core.add_tokens(list(added))
    settings = json.dumps(settings | ({"chat_template": template} if template else {}))
    files = {"tokenizer.json": core.to_str(), "tokenizer_config.json": settings}
    return from_spec({"kind": "hub", "files": files})
