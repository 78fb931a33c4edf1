"""Markdown tables and plots in one style, for the suites' ``render`` functions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ([str(cell).replace("|", "\\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def figure(rows: int = 1, columns: int = 1, **options: Any) -> tuple[Figure, list[Any]]:
    """Return a figure and its axes as a flat list; ``options`` go to ``Figure.subplots``."""
    canvas = Figure(figsize=(max(6.0, 4.6 * columns), 3.4 * rows + 0.4), layout="constrained")
    axes = list(canvas.subplots(rows, columns, squeeze=False, **options).flat)
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
        axis.grid(alpha=0.25)
    return canvas, axes


def log_scale(axis: Any, which: str) -> None:
    """Make the "x" or "y" scale logarithmic, with plain numbers as its labels."""
    axis.set(**{f"{which}scale": "log"})
    scale = getattr(axis, f"{which}axis")
    scale.set_major_locator(LogLocator(subs=(1, 3)))
    scale.set_major_formatter("{x:,.10g}")
    scale.set_minor_formatter(NullFormatter())


def legend(canvas: Figure, columns: int = 4) -> None:
    """Put one legend for all the axes under the figure."""
    entries = {}
    for axis in canvas.axes:
        handles, labels = axis.get_legend_handles_labels()
        entries.update(zip(labels, handles, strict=True))
    if entries:
        canvas.legend(
            entries.values(), entries, loc="outside lower center", ncols=columns, frameon=False
        )


def save(canvas: Figure, folder: Path, name: str, description: str) -> str:
    """Save ``name``.png, and return the Markdown that shows it."""
    canvas.savefig(folder / f"{name}.png", dpi=110, metadata={"Software": None})
    return f"![{description}]({folder.name}/{name}.png)"


def seconds(value: float) -> str:
    return f"{value:.0f} s" if value >= 100 else f"{value:.3g} s"


def size(n_bytes: float) -> str:
    return f"{n_bytes / 1e9:.2f} GB" if n_bytes >= 1e9 else f"{n_bytes / 1e6:.0f} MB"


def why(outcome: dict[str, Any]) -> str:
    """Say why an outcome holds no measurement."""
    status, reason = outcome["status"], outcome["reason"]
    return reason if status == "timeout" else f"{status}: {reason}"
