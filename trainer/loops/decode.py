"""Decodes one set of prompts."""

import itertools
import time

import jax
from etils import epath

from ..backends import processes
from ..backends.base import view_on
from ..core import console, files
from ..core.contracts import Dataset, Record, Tree
from ..core.errors import UserError
from ..data.examples import all_text
from ..data.prompts import PromptSet, is_chat, reference_of
from ..data.sources import Source
from ..inference.engine import Engine
from ..inference.generator import ROW_SETTINGS, TextGenerator
from ..inference.guides import guide_for
from ..inference.settings import EngineSettings, Sampling, values_of
from ..models.decoder import Decoder
from .drafts import read_records
from .infer import MethodDecoding
from .job import Launch
from .passes import Pass
from .session import Session, Weights

_SHOWN_SAMPLES = 3
_CALIBRATION_TOKENS = 2048


class Decoding(Pass):
    """Each input gets one row, in input order. Rows collect in a draft that a rerun continues."""

    kind, output_name = "decode", "decoder_out"

    def __init__(self, session: Session, launch: Launch, prompts: PromptSet) -> None:
        content = prompts.prepare(session.runtime, ROW_SETTINGS)
        super().__init__(session, launch, prompts, [content, _calibration_tokens(session)])
        self._prompts = prompts

    def compute(self, weights: Weights) -> Record:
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
                    draft.append(_record(number, where, row, result))
                progress.advance()
                if jax.process_count() == 1:  # Several would not be at the same row.
                    self.session.check_stop()
        seconds = time.monotonic() - started
        if draft:
            files.publish(draft.path, path)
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
            errors = (
                record["error"]
                for record in read_records(self.output_path(row["step"], 0))
                if "error" in record
            )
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
        return [
            (r["prompt"] if isinstance(r["prompt"], str) else "") + r["text"]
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


def decode_settings(session: Session) -> tuple[Sampling, EngineSettings]:
    experiment, task = session.experiment, session.task
    if not isinstance(task.model, Decoder) or task.tokenizer is None:
        raise UserError(
            "Decoding needs a language model with a tokenizer; "
            f"{experiment.qualified_name()} has none."
        )
    sampling = Sampling(**values_of(Sampling, experiment))
    sampling.check_sampling(task.tokenizer.vocab_size)
    if sampling.json_schema is not None:
        guide_for(sampling.json_schema, task.tokenizer)
    return sampling, EngineSettings(**values_of(EngineSettings, experiment))


def make_generator(session: Session, params: Tree, fixed_pool: bool = False) -> TextGenerator:
    """With an engine for each copy of the weights that this process has a part in."""
    sampling, settings = decode_settings(session)
    model, tokenizer = session.task.model, session.task.tokenizer
    assert tokenizer
    calibration = _calibration_tokens(session)
    engines = [
        Engine(
            model,
            view_on(mesh, params),
            mesh,
            settings,
            tokenizer.vocab_size,
            calibration,
            fixed_pool,
        )
        for mesh in session.backend.replicas()
        if mesh.local_devices
    ]
    return TextGenerator(engines, tokenizer, sampling, session.experiment.seed)


def _calibration_tokens(session: Session) -> list[int]:
    settings, tokenizer = decode_settings(session)[1], session.task.tokenizer
    if settings.kv_cache_dtype != "int8_static" or not tokenizer:
        return []
    texts = all_text([Source(knob="calibration_files", files=settings.calibration_files)])
    encoded = (tokenizer.encode(text[: 16 * _CALIBRATION_TOKENS]) for text in texts)
    tokens = itertools.chain(tokenizer.prefix, itertools.chain.from_iterable(encoded))
    return list(itertools.islice(tokens, _CALIBRATION_TOKENS))


def _record(number: int, where: str, row: Record, result: Record) -> Record:
    record = {
        "id": row.get("id", number),
        "prompt": row.get("messages" if is_chat(row) else "prompt"),
        **result,
    }
    if "error" in record:
        record["error"] = f"{where}: {record['error']}"
    if reference := reference_of(row):
        matches = "error" not in record and record["text"].strip() == reference.strip()
        record |= {"reference": reference, "exact_match": matches}
    return record


def _tally(path: epath.Path) -> dict[str, int]:
    totals = dict.fromkeys(
        ("rows", "refused", "context_full", "generated_tokens", "references", "matches"), 0
    )
    for record in read_records(path):
        totals["rows"] += 1
        totals["refused"] += "error" in record
        totals["context_full"] += "context_full" in record
        totals["generated_tokens"] += sum(
            len(sample["tokens"]) for sample in record.get("samples", [record])
        )
        totals["references"] += "reference" in record
        totals["matches"] += record.get("exact_match", False)
    return totals
