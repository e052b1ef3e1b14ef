"""The `preview` mode: what the model is fed."""

import contextlib
import dataclasses
import itertools
import json
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from ..config.build import build
from ..config.experiment import Experiment
from ..core import console, trees
from ..core.arithmetic import cdiv
from ..core.errors import UserError
from ..core.protocols import Dataset, Record
from ..data.io.parts import Sample
from ..data.text.chat_template import template_of
from ..data.text.conversation import Conversation
from ..data.text.corpus import Corpus
from ..data.text.dataset import TextDataset
from ..data.text.examples import Kind
from ..data.text.group_dataset import GroupDataset
from ..data.text.labelled import LabelledTexts
from ..data.text.masked import MaskedText
from ..data.text.pairs import Pairs
from ..data.text.prompts import PromptSet, is_chat
from ..data.text.source_target import SourcesAndTargets
from ..inference.generator import ROW_SETTINGS
from ..job import length
from ..job.folder import Launch
from ..job.resolve import resolve
from ..job.restore import checkpoint_for_report
from ..job.session import first_row

_EXAMPLES = 3
_MAX_BYTES_COUNTED, _SAMPLE_CHARACTERS = 2**21, 2**19


def preview(experiment: Experiment, launch: Launch, as_json: bool) -> Record:
    experiment = resolve(experiment, checkpoint_for_report(launch), training=True)
    found = {}
    for dataset in build(list(experiment.datasets())):
        describe: Any = _text if isinstance(dataset, TextDataset) else _arrays
        describe = _groups if isinstance(dataset, GroupDataset) else describe
        found[dataset.name] = facts = describe(dataset, launch.runtime)
        if dataset.is_training:
            facts["num_train_steps"] = _num_train_steps(experiment, dataset, facts)
    if getattr(experiment, "decode_files", None):
        for prompts in build(list(experiment.decoder_datasets())):
            if isinstance(prompts, PromptSet):
                found[prompts.name] = _prompts(prompts, launch.runtime)
    if not found:
        raise UserError(f"{experiment.qualified_name()} has no data. Add --fdl.eval_files=PATH.")
    report = {"datasets": found}
    console.result(json.dumps(_without_pieces(report)) if as_json else _in_words(found))
    return _without_pieces(report)


def _num_train_steps(experiment: Experiment, dataset: Dataset, facts: Record) -> int:
    if not (epochs := length.epochs_of(experiment)):
        return experiment.num_train_steps
    # `dataset` may hold only a sample, while `facts` has the estimate for the whole source.
    rows = length.rows_in(epochs, dataset) * (facts.get("packed_rows") or facts["rows"])
    return length.steps_until(round(rows / (dataset.rows_per_epoch() or 1)), dataset)


@contextlib.contextmanager
def _prepared(dataset: TextDataset | GroupDataset, runtime: ConfigDict) -> Iterator[float]:
    """Tokenizing a large source takes minutes, so its sizes are estimated from its start. It
    yields how many times larger the whole is."""
    with contextlib.ExitStack() as stack:
        sample = Sample(_SAMPLE_CHARACTERS)
        size = sum(part.size() for part in dataset.source.parts() if not part.holds_tokens)
        if size > _MAX_BYTES_COUNTED:
            dataset.source = dataclasses.replace(dataset.source, sample=sample)
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            runtime = ConfigDict(runtime.to_dict() | {"cache_dir": scratch})
        dataset.prepare(runtime)
        yield sample.scale


def _groups(dataset: GroupDataset, runtime: ConfigDict) -> Record:
    with _prepared(dataset, runtime) as scale:
        count = round(dataset.rows_per_epoch() * scale)
        shown = range(min(dataset.rows_per_epoch(), _EXAMPLES))
        return {
            "rows": count,
            "tokens": round(int(dataset.sizes.sum()) * scale),
            "steps": cdiv(count, dataset.batch_size),
            "estimated": scale > 1,
            "examples": [example for number in shown for example in _sequences(dataset, number)],
        }


def _sequences(dataset: GroupDataset, number: int) -> Iterator[Record]:
    if isinstance(dataset, SourcesAndTargets):
        source, target = (each.ids for each in dataset.group(number).sequences)
        ids = np.concatenate([source[:-1], target[1:]])
        yield _marked(dataset, ids, np.arange(len(ids)) >= len(source) - 1)
        return
    # Except in DPO's pairs, the last id is a dummy target that marks where the text is read.
    end = None if type(dataset) is Pairs else -1
    label = {}
    if isinstance(dataset, LabelledTexts):
        label["label"] = dataset.labels[dataset.record(number)["label"]]
    for ids, scored, _ in dataset.group(number).sequences:
        yield _marked(dataset, ids[:end], scored[:end]) | label


def _text(dataset: TextDataset, runtime: ConfigDict) -> Record:
    with _prepared(dataset, runtime) as scale:
        corpora = dataset.corpora
        rows = sum(len(np.unique(corpus.examples["row"])) for corpus in corpora)
        packed = round(dataset.rows_per_epoch() * scale)
        examples = [
            _example(dataset, corpus, number)
            for corpus in corpora[:_EXAMPLES]
            for number in range(min(len(corpus.examples), cdiv(_EXAMPLES, len(corpora))))
        ]
        return {
            "rows": round(rows * scale) if rows > len(corpora) else rows,
            "tokens": round(sum(len(corpus.tokens) for corpus in corpora) * scale),
            "packed_rows": packed,
            "steps": cdiv(packed, dataset.batch_size),
            "estimated": scale > 1,
            "examples": _masked(dataset) if isinstance(dataset, MaskedText) else examples,
        }


def _masked(dataset: MaskedText) -> list[Record]:
    """The first text of each of the first rows."""
    batch = next(dataset.batches(0, range(min(_EXAMPLES, dataset.batch_size))))
    rows = zip(batch["inputs"], batch["weights"] > 0, batch["segment_ids"] == 1, strict=True)
    return [_marked(dataset, ids[own], scored[own]) for ids, scored, own in rows]


def _example(dataset: TextDataset, corpus: Corpus, number: int) -> Record:
    """Its first window or, where evaluation counts them from the end, its last."""
    ends = corpus.examples["end"]
    start, end = int(ends[number - 1]) if number else 0, int(ends[number])
    is_cut = end - start > dataset.seq_len + 1
    if is_cut and not dataset.is_training and corpus.examples["kind"][number] != Kind.DOCUMENT:
        start = end - dataset.seq_len - 1
    span = slice(start, min(end, start + dataset.seq_len + 1))
    tokens = corpus.tokens[span]
    scored = np.ones(len(tokens), bool) if corpus.scored is None else corpus.scored[span]
    return _marked(dataset, tokens, scored) | {"cut": is_cut}


def _marked(dataset: TextDataset | GroupDataset, tokens: np.ndarray, is_target: Any) -> Record:
    ids, marks = tokens.tolist(), [False, *is_target[1:].tolist()]
    spell = (
        dataset.tokenizer.spell if dataset.tokenizer else lambda ids: "".join(f"{n} " for n in ids)
    )
    text, pieces, done, count = spell(ids), [], 0, 0
    for is_scored, run in itertools.groupby(marks):
        count += len(list(run))
        # A character whose bytes lie on both sides goes with the later one.
        upto = len(text) if count == len(ids) else len(spell(ids[:count]).rstrip("\ufffd"))
        pieces.append((text[done:upto], is_scored))
        done = upto
    scored = [piece for piece, is_scored in pieces if is_scored]
    return {"text": text, "scored": scored, "tokens": len(ids), "pieces": pieces}


def _arrays(dataset: Dataset, runtime: ConfigDict) -> Record:
    dataset.prepare(runtime)
    rows = dataset.rows_per_epoch()
    fields = [
        f"{name}: "
        + (str(array[0].tolist()) if array.size <= 16 else f"{array.dtype}{list(array.shape[1:])}")
        for name, array in trees.flatten(first_row(dataset)).items()
    ]
    steps = rows and cdiv(rows, dataset.batch_size)
    return {
        "rows": rows,
        "tokens": None,
        "packed_rows": rows,
        "steps": steps,
        "examples": [{"text": "\n".join(fields), "scored": []}],
    }


def _prompts(prompts: PromptSet, runtime: ConfigDict) -> Record:
    def text_of(row: Record) -> str:
        if is_chat(row) and prompts.tokenizer:
            return template_of(prompts.tokenizer).prompt(Conversation.of_row(row), None).text
        return str(row.get("prompt"))

    prompts.prepare(runtime, ROW_SETTINGS)
    rows = itertools.islice(prompts.rows(), _EXAMPLES)
    return {
        "rows": prompts.count,
        "tokens": None,
        "examples": [{"text": text_of(row), "scored": []} for _, row in rows],
    }


def _without_pieces(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_pieces(item) for key, item in value.items() if key != "pieces"}
    return list(map(_without_pieces, value)) if isinstance(value, list) else value


def _in_words(found: dict[str, Record]) -> str:
    units = {
        "rows": "row{}",
        "tokens": "token{}",
        "packed_rows": "row{} once packed",
        "steps": "step{} for one pass",
        "num_train_steps": "step{} in the run",
    }
    lines = ["Scored text stands between \u27e6 and \u27e7."]
    for name, facts in found.items():
        sizes = ", ".join(
            f"{facts[key]:,} {unit.format('s' * (facts[key] != 1))}"
            for key, unit in units.items()
            if facts.get(key) is not None
        )
        lines.append(f"\n{name}: {'about ' * bool(facts.get('estimated'))}{sizes}")
        for number, example in enumerate(facts["examples"], 1):
            pieces = example.get("pieces", [(example["text"], False)])
            lines.append(f"--- {number}{', longer than seq_len' * example.get('cut', False)}")
            lines[-1] += f", label {example['label']}" if "label" in example else ""
            lines.append(
                "".join(f"\u27e6{text}\u27e7" if is_scored else text for text, is_scored in pieces)
            )
    return "\n".join(lines)
