"""The model card of an export."""

import json
import os
import pathlib
from collections.abc import Mapping
from typing import Any

import yaml

from ..core import console


def write_card(
    folder: pathlib.Path,
    title: str,
    base: str | None,
    is_adapter: bool,
    task: str,
    step: int,
    settings: Mapping[str, Any],
    results: Mapping[str, Mapping[str, Any]],
) -> None:
    """Names and values stand in code blocks, as JSON, so none is taken for markup."""
    facts: dict[str, Any] = {"library_name": "peft" if is_adapter else "transformers"}
    facts |= {"pipeline_tag": task, "tags": ["meshloop"]}
    facts |= {"base_model": base} if base and not os.path.isabs(base) else {}
    about = {
        "model": title,
        "base model": base,
        "form": "LoRA adapter" if is_adapter else "whole model",
        "step": step,
    }
    scores = {
        f"{dataset} {name}": float(f"{value:.5g}") if isinstance(value, float) else value
        for dataset, row in results.items()
        for name, value in row.items()
    }
    sections = {"Model": about, "Settings": settings, "Results": scores}
    text = "".join(
        f"\n## {name}\n\n```\n{_lines(rows)}\n```\n" for name, rows in sections.items() if rows
    )
    heading = f"---\n{yaml.safe_dump(facts)}---\n\n# Trained with meshloop\n"
    (folder / "README.md").write_text(heading + text, encoding="utf-8")


def _lines(rows: Mapping[str, Any]) -> str:
    return console.table(
        [
            [json.dumps(name)[1:-1], json.dumps(_public(value), default=repr)]
            for name, value in rows.items()
            if value is not None
        ]
    )


def _public(value: Any) -> Any:
    """A card is published, so it has the names of files and not the folders above them."""
    if isinstance(value, dict):
        return {_public(key): _public(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_public, value))
    is_path = isinstance(value, str) and (os.path.isabs(value) or "://" in value)
    return value.rstrip("/").rpartition("/")[2] if is_path else value
