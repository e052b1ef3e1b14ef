"""Decodes one set of prompts."""

import itertools
import time
from collections.abc import Callable

import jax
from etils import epath

from ..core import console
from ..core.errors import UserError
from ..core.protocols import Dataset, Record
from ..data.text.answers import graded
from ..data.text.prompts import PromptSet, identity_of, reference_of
from ..distributed import processes
from ..inference.generator import ROW_SETTINGS
from ..job.folder import Launch
from ..job.passes import Pass
from ..job.session import Session, Weights
from ..job.writer import read_records
from ..models.encoder_decoder import EncoderDecoder
from .generators import calibration_tokens, make_generator
from .infer import MethodDecoding

_SHOWN_SAMPLES = 3


class Decoding(Pass):
    """Each input gets one row, in input order. Rows collect in a draft that a rerun continues."""

    kind, output_name, uses_engine = "decode", "decoder_out", True

    def __init__(self, session: Session, launch: Launch, prompts: PromptSet) -> None:
        content = prompts.prepare(session.runtime, ROW_SETTINGS)
        super().__init__(session, launch, prompts, [content, calibration_tokens(session)])
        self._prompts = prompts

    def compute(self, weights: Weights, check_stop: Callable[[], None]) -> Record:
        # Processes that share a copy of the weights decode the same rows; the first one writes.
        team, teams = self.session.backend.teams()
        writes = team == jax.process_index()
        path = self.output_path(weights.step, team)
        generator = make_generator(self.session, weights.params)
        generator.date = getattr(generator.tokenizer, "date", None)
        draft = self.draft(path, weights.id, teams) if writes else None
        done = processes.exchange("main", draft.rows if draft else 0)[team]
        if done:
            console.say(f"decode {self.dataset}: {done:,} rows were done before.")

        started, generated = time.monotonic(), 0
        share = range(teams.index(team), self._prompts.count, len(teams))
        numbered = itertools.islice(
            enumerate(self._prompts.rows()), share.start + done * share.step, None, share.step
        )
        asked, answered = itertools.tee(numbered)
        results = generator.run((number, row) for number, (_, row) in asked)
        with console.Progress(f"decode {self.dataset}", len(share), "row", done) as progress:
            for (number, (where, row)), result in zip(answered, results, strict=True):
                generated += sum(
                    len(sample["tokens"]) for sample in result.get("samples", [result])
                )
                if draft:
                    draft.append(_record(number, where, row, result, self._prompts.answer_pattern))
                progress.advance()
                if jax.process_count() == 1:  # Several would not be at the same row.
                    check_stop()
        seconds = time.monotonic() - started
        if draft:
            draft.publish()
        shares = processes.exchange(
            "main", _tally(path) | {"generated": generated} if writes else {}
        )
        self.drop_other_shards(weights.step, teams)
        if processes.is_leader():
            self.summaries.text("samples", "\n\n".join(self._samples(weights.step)), weights.step)

        totals = {name: sum(share.get(name, 0) for share in shares) for name in shares[0]}
        metrics = {
            name: totals[name] for name in ("rows", "refused", "context_full", "generated_tokens")
        }
        if totals["references"]:
            metrics["exact_match"] = totals["matches"] / totals["references"]
        return metrics | {"tokens_per_second": totals["generated"] / seconds}

    def show(self, row: Record) -> None:
        if processes.is_leader():
            for sample in self._samples(row["step"]):
                console.result(sample + "\n")
            shards = map(read_records, sorted(self.outputs_of(row["step"])))
            errors = (record["error"] for shard in shards for record in shard if "error" in record)
            for error in itertools.islice(errors, 5 if row["refused"] else 0):
                console.say(f"Refused {error}")
        super().show(
            {name: value for name, value in row.items() if value or name in ("step", "exact_match")}
        )
        console.say(f"Wrote {self.output_path(row['step'], 0)}")

    def _samples(self, step: int) -> list[str]:
        records = (
            record for record in read_records(self.output_path(step, 0)) if "error" not in record
        )
        gap = "\n" if isinstance(self.session.task.model, EncoderDecoder) else ""
        return [
            (r["prompt"] + gap if isinstance(r["prompt"], str) else "") + r["text"]
            for r in itertools.islice(records, _SHOWN_SAMPLES)
        ]


def decodings(session: Session, launch: Launch) -> list[Pass]:
    if not session.datasets["decode"]:
        raise UserError(
            f"{session.experiment.qualified_name()} has nothing to decode: no decoder_datasets()."
        )
    return [
        MethodDecoding(session, launch, data, "decode")
        if isinstance(data, Dataset)
        else Decoding(session, launch, data)
        for data in session.datasets["decode"]
    ]


def _record(number: int, where: str, row: Record, result: Record, pattern: str | None) -> Record:
    record = identity_of(number, row) | result
    if "error" in record:
        record["error"] = f"{where}: {record['error']}"
    if reference := reference_of(row):
        record |= graded(None if "error" in record else record["text"], reference, pattern)
    return record


def _tally(path: epath.Path) -> dict[str, int]:
    totals = dict.fromkeys(
        ("rows", "refused", "context_full", "generated_tokens", "references", "matches"), 0
    )
    for record in read_records(path):
        totals["rows"] += 1
        totals["refused"] += "error" in record
        samples = record.get("samples", [record])
        totals["context_full"] += any("context_full" in sample for sample in samples)
        totals["generated_tokens"] += sum(len(sample["tokens"]) for sample in samples)
        totals["references"] += "reference" in record
        totals["matches"] += record.get("exact_match", False)
    return totals
