"""Warn when much of a new table lies outside the values that a model was fitted on."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from gpuimpute.imputation.roles import Description
from gpuimpute.inspection.finding import listed
from gpuimpute.progress import warn_caller
from gpuimpute.table import Table, align, novelties

# By chance, about 2 / n of new values lie outside the range of n fitted ones.
_NOTABLE_SHARE, _FEWEST_CELLS = 0.2, 10
_MOST_ROWS = 500  # They tell a share to within 4%, and add little to the time of a fill.


def warn_of_unfamiliar_rows(description: Description, table: Table, check: str) -> None:
    """Look at evenly spaced rows of `table`. `check` says how the caller can measure the error."""
    if table.n_rows < _FEWEST_CELLS:
        return
    if table.n_rows > _MOST_ROWS:
        table = table.take(np.linspace(0, table.n_rows - 1, _MOST_ROWS).astype(np.int64))
    schema = description.schema
    view = description.rules.view(table, schema)
    n_unfamiliar = {
        str(found.name): sum(found.unseen.values()) + found.n_below + found.n_above
        for found in novelties(view, schema)
    }
    if max(n_unfamiliar.values(), default=0) >= _FEWEST_CELLS:
        counts = view.n_rows - view.gap_counts()[align(view, schema)]
        n_observed = {str(c.name): n for c, n in zip(schema.columns, counts, strict=True)}
        warn_of_unfamiliar_counts(description, n_unfamiliar, n_observed, check)


def expected_to_move(description: Description) -> set[str]:
    """Name the dates, groups and running totals, whose new values are no news."""
    by_role = {*description.key_columns, *description.rules.having("monotone")}
    return {
        str(column.name)
        for j, column in enumerate(description.schema.modelled)
        if j in by_role or column.kind == "datetime"
    }


def warn_of_unfamiliar_counts(
    description: Description,
    n_unfamiliar: Mapping[str, int],
    n_observed: Mapping[str, int],
    check: str,
) -> None:
    """`n_unfamiliar` counts a column's values outside the fitted range, and its unseen levels."""
    expected = expected_to_move(description)
    shares = []
    for column in description.schema.modelled:
        name = str(column.name)
        count = n_unfamiliar.get(name, 0)
        if name in expected or count < _FEWEST_CELLS:
            continue
        if count >= _NOTABLE_SHARE * n_observed[name]:
            shares.append((count / n_observed[name], name))
    if shares:
        shares.sort(reverse=True)
        warn_caller(
            f"Many values of {listed([name for _, name in shares])} (up to {shares[0][0]:.0%}) lie "
            "outside what the model was fitted on, so the errors of the fit may not hold. "
            f"Measure them on these rows with {check}, or fit again"
        )
