"""Multiple imputation: several completed tables, whose differences carry the uncertainty."""

from __future__ import annotations

from typing import Any

from gpuimpute.backend import get_backend
from gpuimpute.imputation.roles import Description, Roles
from gpuimpute.parameters import check_count, checking_options
from gpuimpute.progress import show_progress
from gpuimpute.seeds import resolve_seed
from gpuimpute.table import Table, as_table, encode, restore
from gpuimpute.uncertainty.draws import DrawPlan, draw_tables


@checking_options
def multiple_impute(
    X: Any,
    m: int = 5,
    *,
    n_estimators: int = 10,
    max_iter: int = 5,
    target: Any = None,
    categorical: Any = None,
    columns: Any = None,
    predictors: Any = None,
    memory: int | str | None = None,
    device: str = "auto",
    random_state: Any = None,
    n_jobs: int | None = None,
    verbose: bool = False,
) -> list[Any]:
    """Return `m` copies of `X` whose gaps hold random donors' values. Analyse each, then `pool`.

    A donor is drawn by its proximity to the row, in a forest that predicts the column from the
    others and from its linear trend. Each table's forests grow on their own bootstrap sample.

    Parameters
    ----------
    X : table
        It should hold every column of the later analysis, the outcome too.
    m : int, default 5
    n_estimators : int, default 10
        Trees for each table, column and pass.
    max_iter : int, default 5
        Passes over the columns with gaps. One is made if only one column has any.
    target, categorical, columns, predictors, memory, device, random_state, n_jobs, verbose
        As for the imputers.

    Returns
    -------
    list of m tables, in the container of `X`
    """
    m, n_trees = check_count("m", m), check_count("n_estimators", n_estimators)
    n_passes = check_count("max_iter", max_iter)
    table, backend = as_table(X), get_backend(device, n_jobs, memory)
    roles, seed = Roles(categorical, columns, predictors, target), resolve_seed(random_state)
    description, with_gaps = describe(table, roles)
    schema, layout = description.schema, description.layout
    roles.warn_of_skipped(schema, table.gap_counts())
    values = encode(table, schema, backend)
    if not with_gaps:
        return [restore(table, schema, values, backend, []) for _ in range(m)]
    plan = DrawPlan(layout.n_levels, with_gaps, layout.predictors, m, n_trees, n_passes)
    with show_progress(verbose):
        return [
            restore(table, schema, drawn, backend, description.filled_columns)
            for drawn in draw_tables(backend, values, plan, seed)
        ]


def describe(table: Table, roles: Roles) -> tuple[Description, list[int]]:
    """Return the description of all rows, and the modelled columns whose gaps have to be drawn:
    those to fill, and those that inform them."""
    description, counts = roles.describe(table), table.gap_counts()
    used = description.layout.predictors.copy()
    used[list(description.filled_columns)] = True
    columns = description.schema.modelled
    return description, [
        j for j, column in enumerate(columns) if counts[column.position] and used[j]
    ]
