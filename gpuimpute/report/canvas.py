"""The look that the plots share, and the way a user's text gets into them."""

from __future__ import annotations

import io
from collections.abc import Iterable
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

BLUE, ORANGE, GREY = "#2166ac", "#d95f02", "#8c8c8c"
WIDTH = 9.0  # inches

# Matplotlib would otherwise read a name such as $x^$ as a formula.
AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}


class Canvas(Figure):
    """A figure that belongs to no window, and shows itself in a notebook."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def new_figure(height: float, *grid: int, **options: Any) -> tuple[Figure, list[Axes]]:
    """Return a figure and its axes as a flat list; `grid` and `options` go to `subplots`."""
    figure = Canvas(figsize=(WIDTH, height), layout="constrained")
    axes = list(figure.subplots(*grid, squeeze=False, **options).flat)
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def note(message: str) -> Figure:
    """Return a figure that says why there is nothing to draw."""
    figure = Canvas(figsize=(WIDTH, 0.8))
    figure.text(0.5, 0.5, message, ha="center", va="center")
    return figure


def visible(value: Any) -> str:
    """Return text with its control characters spelled out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def short(value: Any, most: int = 32) -> str:
    """Return a label of at most `most` characters, with its end: names often differ there."""
    text = visible(value)
    return text if len(text) <= most else f"{text[: most - most // 3 - 1]}…{text[-(most // 3) :]}"


def label_rows(axis: Axes, names: Iterable[Any], most: int = 32) -> None:
    """Name the rows at y = 0, 1, ..., from the top down."""
    labels = [short(name, most) for name in names]
    axis.set_yticks(range(len(labels)), labels, **AS_TYPED)
    axis.set_ylim(len(labels) - 0.5, -0.5)
    axis.tick_params(axis="y", length=0)


def legend(figure: Figure, handles: list[Any], labels: Iterable[Any], **options: Any) -> None:
    options = {"loc": "outside upper center", "ncols": len(handles), "frameon": False, **options}
    # Labels are set afterwards, because a legend drops those that begin with an underscore.
    box = figure.legend(handles, [" "] * len(handles), **options)
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set(text=short(label, 48), **AS_TYPED)


def percent(share: float) -> str:
    """Never rounds a few cells to 0%, or nearly all to 100%."""
    if 0 < share < 0.001:
        return "<0.1%"
    return ">99.9%" if 0.999 < share < 1 else f"{100 * share:.1f}%".replace(".0%", "%")
