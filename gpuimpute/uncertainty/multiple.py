"""Multiple imputation: several completed tables, whose differences carry the uncertainty."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from gpuimpute.backend import get_backend
from gpuimpute.errors import InputError
from gpuimpute.imputation.filling import UNPLACED
from gpuimpute.imputation.roles import ColumnRoles, Description
from gpuimpute.parameters import check_count, checking_options
from gpuimpute.progress import show_progress, warn_caller
from gpuimpute.rules.enforcement import DrawStream
from gpuimpute.rules.rows import EncodedRows, warn_of
from gpuimpute.rules.written import RulesLike
from gpuimpute.seeds import SeedLike, resolve_seed, spawn_seeds
from gpuimpute.settings import mention
from gpuimpute.table import Columns, TableLike, as_table
from gpuimpute.table.containers import as_frame
from gpuimpute.uncertainty.convergence import LEAST_PASSES, rhat
from gpuimpute.uncertainty.draws import Chains
from gpuimpute.uncertainty.panel import Panel

_MOST_PASSES = 40
_CENSORED = 103  # a random stream, apart from the imputers'


class Draws(list[TableLike]):
    """The completed tables of `multiple_impute`: a list, with an account of how they were drawn.

    Attributes
    ----------
    convergence : DataFrame
        A row for each filled column: its `rhat`, the `limit` that chance alone would stay under,
        whether it has `settled`, and the `n_passes`. R-hat is 1 where one pass is exact.
    traces : DataFrame
        The `mean` and `spread` of the drawn values, by `column`, `table` and `pass`. For a category
        they are the share of its commonest level, and the chance that two draws differ.
    original : table
        The table with its gaps.
    inapplicable : list of dict
        For each table, the rows that a rule leaves empty, by column.

    Examples
    --------
    >>> import gpuimpute as gi
    >>> gi.multiple_impute([[1.5, 10.0], [2.5, None], [3.5, 30.0]]).convergence["rhat"].tolist()
    [1.0]
    """

    original: TableLike
    convergence: pd.DataFrame
    traces: pd.DataFrame
    inapplicable: list[Mapping[Any, np.ndarray]]
    description: Description
    seed: int

    def to_long(self) -> pd.DataFrame:
        """One pandas table of the original (`.imp` 0) and the draws, as mice's `as.mids` reads it.

        `.id` numbers the rows from 1.
        """
        table, tables = as_table(self.original), [self.blanked(), *self]
        names = table.names or [f"x{j}" for j in range(table.n_columns)]
        long = pd.concat(
            [as_frame(as_table(one).select(range(len(names))), "pandas", names) for one in tables],
            ignore_index=True,
        )
        for name, values in reversed(self.stack_index().items()):
            long.insert(0, name, values)
        return long

    def stack_index(self) -> dict[str, np.ndarray]:
        """The columns `.imp` and `.id` of `to_long`."""
        table = as_table(self.original)
        if taken := {".imp", ".id"}.intersection(table.names or ()):
            raise InputError(f"the table has a column {taken.pop()!r} already; rename it")
        tables, rows = np.indices((len(self) + 1, table.n_rows)).reshape(2, -1)
        return {".imp": tables, ".id": rows + 1}

    def blanked(self) -> TableLike:
        """`original`, with true gaps in place of the codes that the rules list as missing."""
        table = as_table(self.original)
        if not any(rule.missing for rule in self.description.rules.columns):
            return self.original
        names = table.names or list(range(table.n_columns))
        gaps = self.description.rules.view(table, self.description.schema).gaps()
        return as_frame(table.select(range(len(names))), "pandas", names).mask(gaps)


@checking_options
def multiple_impute(
    X: TableLike,
    m: int = 5,
    *,
    n_estimators: int = 10,
    max_iter: int | None = None,
    target: Columns = None,
    categorical: Columns = None,
    columns: Columns = None,
    predictors: Columns = None,
    group: Columns = None,
    time: Columns = None,
    look_ahead: bool = True,
    ignore: Columns = None,
    rules: RulesLike = None,
    memory: int | str | None = None,
    device: str = "auto",
    random_state: SeedLike = None,
    n_jobs: int | None = None,
    verbose: bool = False,
) -> Draws:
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
    max_iter : int, optional
        Passes over the columns with gaps. By default 5, and up to 40 until the draws have settled.
        One is made if only one column has gaps.
    target, categorical, columns, predictors, group, time, ignore, rules
        As for the imputers.
    look_ahead : bool, default True
        False is refused: draws that ignore later rows would bias an analysis.
    memory, device, random_state, n_jobs, verbose
        As for the imputers.

    Returns
    -------
    Draws
        A list of m tables in the container of `X`, with `convergence`, `traces` and `to_long()`.

    Examples
    --------
    >>> import gpuimpute as gi
    >>> draws = gi.multiple_impute([[1.5, 10.0], [2.5, None], [3.5, 30.0]], m=2)
    >>> draws.to_long().shape
    (9, 4)
    """
    m, n_trees = check_count("m", m), check_count("n_estimators", n_estimators)
    n_passes = None if max_iter is None else check_count("max_iter", max_iter)
    roles = ColumnRoles(
        categorical, columns, predictors, target, group, time, look_ahead, ignore, rules
    )
    if not look_ahead:
        raise InputError(
            f"{mention('look_ahead', False)} is for single fills: draws that ignore later rows "
            "would bias an analysis"
        )
    table, backend, seed = (
        as_table(X),
        get_backend(device, n_jobs, memory),
        resolve_seed(random_state),
    )
    description = roles.describe(table)
    rows = description.rows(table, backend)
    roles.warn_of_skipped(description.schema, rows.view.gap_counts())
    description.warn_of_findings(table, backend)
    values, censored = rows.values(), rows.censored
    if censored is not None:
        values[:, censored.columns] = censored.stand_ins(censored.fit(values), values)
    with show_progress(verbose):
        chains = Chains(
            backend,
            values,
            description.layout,
            columns_to_draw(description, backend.to_host(backend.xp.isnan(values))),
            panel_of(description, rows),
            m=m,
            n_trees=n_trees,
            seed=seed,
            limits=rows.limits if description.rules else None,
        )
        _run(chains, n_passes)
    draws, names = Draws(), [column.name for column in description.schema.modelled]
    draws.original, draws.inapplicable, draws.description, draws.seed = X, [], description, seed
    for drawn, own in zip(chains.tables(), spawn_seeds(seed, m, _CENSORED).tolist(), strict=True):
        if censored is not None:
            rng = np.random.default_rng(own)
            model = censored.fit(drawn, rng)
            drawn[:, censored.columns] = censored.settled_draws(model, drawn, rng)
        draws.append(rows.write(drawn, DrawStream(own)))
        draws.inapplicable.append({names[j]: at for j, at in rows.inapplicable.items()})
    warn_of(rows.notes)
    draws.convergence, draws.traces = _account(chains, description)
    if len(unsettled := draws.convergence.query("rhat > limit").index):
        warn_caller(
            f"The draws of {', '.join(map(repr, unsettled[:8]))} have not settled after "
            f"{len(chains.traces)} passes, so pooled results may be biased. Look at their traces, "
            "and leave out columns that nearly repeat them"
        )
    return draws


def columns_to_draw(description: Description, gaps: np.ndarray) -> list[int]:
    """The columns that have `gaps` and values, and are to be filled or inform those that are."""
    used = description.layout.predictors | description.wanted
    return np.flatnonzero(used & gaps.any(axis=0) & ~gaps.all(axis=0)).tolist()  # type: ignore[no-any-return]


def panel_of(description: Description, rows: EncodedRows) -> Panel | None:
    if description.keys is None:
        return None
    keys = description.keys.read(rows.view)
    if n_unplaced := int((~keys.placed).sum()):
        warn_caller(f"{UNPLACED}: {n_unplaced:,}")
    return Panel.of(keys)


def _run(chains: Chains, n_passes: int | None) -> None:
    chains.advance(1 if chains.is_exact else n_passes or LEAST_PASSES)
    while n_passes is None and not chains.is_exact and len(chains.traces) < _MOST_PASSES:
        found, limit = rhat(chains.traces)
        if (found <= limit).all():
            break
        chains.advance(len(chains.traces))


def _account(chains: Chains, description: Description) -> Iterable[pd.DataFrame]:
    kept = [k for k, j in enumerate(chains.columns) if j in description.filled_columns]
    columns = [description.schema.modelled[chains.columns[k]] for k in kept]
    names = pd.Index([column.name for column in columns], tupleize_cols=False, name="column")
    found, limit = (np.ones(len(chains.columns)), 1.0) if chains.is_exact else rhat(chains.traces)
    n_passes, m = chains.traces.shape[:2]
    convergence = pd.DataFrame({"rhat": found[kept], "limit": limit}, names)
    yield convergence.assign(settled=found[kept] <= limit, n_passes=n_passes)
    traces = chains.traces[:, :, kept].transpose(2, 1, 0, 3)
    for own, column in zip(traces, columns, strict=True):
        own[...] = column.own_units(own)
        own[..., 0] += column.own_units(float(column.offset) * column.factor)
    places, tables, passes = np.indices((len(kept), m, n_passes)).reshape(3, -1)
    index = {"column": names[places], "table": tables + 1, "pass": passes + 1}
    yield pd.DataFrame(index | {"mean": traces[..., 0].ravel(), "spread": traces[..., 1].ravel()})
