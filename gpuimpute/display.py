"""Show a result in a notebook, as HTML in which a user's text stays text."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

# A notebook grows slow and hard to read when one cell shows thousands of rows.
_MOST_ROWS = 60


def html_summary(title: str, table: pd.DataFrame | None = None, notes: Iterable[str] = ()) -> str:
    """Return a bold title, a table and a list of notes, for a `_repr_html_` method.

    Everything is escaped, since column names and labels come from the user's data. The table's
    index is shown unless it is unnamed and only counts the rows.
    """
    import pandas as pd

    parts = [f"<p><strong>{escape(title)}</strong></p>"]
    if table is not None and len(table):
        counts_rows = isinstance(table.index, pd.RangeIndex) and table.index.name is None
        parts.append(
            table.to_html(
                escape=True,
                index=not counts_rows,
                max_rows=_MOST_ROWS,
                border=0,
                na_rep="",
                float_format="{:.4g}".format,
            )
        )
    if items := [f"<li>{escape(note)}</li>" for note in notes]:
        parts.append(f"<ul>{''.join(items)}</ul>")
    # These classes stop Jupyter from reading the text between two dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
