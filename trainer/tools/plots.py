"""Curves, as text and as an image."""

from collections.abc import Sequence
from typing import IO

import numpy as np

Curves = dict[str, list[tuple[int, float]]]
"""For each job, its steps and values."""
MARKS = "*o+x#@%&=~ABCDEFGHIJ"
_WIDTH, _HEIGHT = 64, 12


def as_text(curves: Curves, jobs: Sequence[str]) -> str:
    points = np.concatenate(list(curves.values()))
    (first, low), (last, high) = points.min(0), points.max(0)
    grid = np.full((_HEIGHT, _WIDTH), " ")
    for job, curve in curves.items():
        steps, values = np.array(curve).T
        places = np.round((steps - first) / (last - first or 1) * (_WIDTH - 1))
        columns = np.arange(places[0], places[-1] + 1, dtype=int)
        rows = (high - np.interp(columns, places, values)) / (high - low or 1) * (_HEIGHT - 1)
        grid[np.round(rows).astype(int), columns] = MARKS[jobs.index(job)]
    labels = [f"{high:.4g}", *[""] * (_HEIGHT - 2), f"{low:.4g}"]
    lines = [
        f"{label:>9} |{''.join(row)}".rstrip() for label, row in zip(labels, grid, strict=True)
    ]
    lines.append(f"{'step':>9}  {first:<{_WIDTH // 2},.0f}{last:>{_WIDTH // 2},.0f}")
    return "\n".join(
        [*lines, " " * 11 + "   ".join(f"{MARKS[jobs.index(job)]} {job}" for job in curves)]
    )


def write_image(file: IO[bytes], charts: dict[str, Curves], jobs: Sequence[str]) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6 * len(charts), 4), layout="constrained")
    for axes, (title, curves) in zip(
        figure.subplots(1, len(charts), squeeze=False)[0], charts.items(), strict=True
    ):
        lines = []
        for job, curve in curves.items():
            style = f"C{jobs.index(job)}" + "-o" * (len(curve) < 20)
            lines += axes.plot(*zip(*curve, strict=True), style)
        axes.set(title=title, xlabel="step")
        for label in axes.legend(lines, list(curves)).get_texts():
            label.set_parse_math(False)
    figure.savefig(file, format="png")
