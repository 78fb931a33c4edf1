"""The result of multiple imputation: m completed tables, and an account of how they were drawn."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gpuimpute._version import __version__
from gpuimpute.display import html_summary
from gpuimpute.errors import InputError
from gpuimpute.imputation.roles import Description
from gpuimpute.table import TableLike, as_table
from gpuimpute.table.containers import as_frame
from gpuimpute.table.keys import key_names

_MOST_NAMES = 12  # A sentence names this many columns, and counts the rest.


class DrawSettings(NamedTuple):
    """What a report of the method needs to know about the fit."""

    n_passes: int
    n_trees: int
    n_rows_fitted: int
    fitted_on: str  # "these rows", "a sample" of them, or "other rows"


class Draws(list[TableLike]):
    """A list of m completed tables, with an account of how they were drawn.

    Attributes
    ----------
    convergence : DataFrame
        A row for each column that had gaps in the fitted rows: its `rhat`, the `limit` that chance
        alone would stay under, whether it has `settled`, and the `n_passes`. R-hat is 1 where one
        pass is exact.
    traces : DataFrame
        The `mean` and `spread` of the fitted rows' draws, by `column`, `table` and `pass`. For a
        category they are the share of its commonest level, and the chance that two draws differ.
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
    # Draws that an earlier release pickled read the rest from here.
    settings: DrawSettings | None = None
    notes: tuple[Mapping[str, int], ...] = ()  # for each table, the cells at odds with a rule
    n_filled: Mapping[Any, int] = MappingProxyType({})  # by column, in the fullest table
    n_unplaced: int = 0  # the rows that lack their group or time

    def __repr__(self) -> str:
        return f"<{self._title()}. {self._verdict()}>"

    def _repr_html_(self) -> str:
        counts = pd.Series(list(self.n_filled.values()), list(self.n_filled), int, "n_filled")
        table = counts.rename_axis("column").to_frame().join(self.convergence)
        return html_summary(self._title(), table, [self._verdict()])

    def _title(self) -> str:
        table = as_table(self.original)
        cells = f", with {sum(self.n_filled.values()):,} drawn cells in each" * bool(self.settings)
        return f"Draws: {len(self)} tables of {table.n_rows:,} x {table.n_columns:,}{cells}"

    def _verdict(self) -> str:
        found = self.convergence
        if found.empty:
            return "The fitted rows had no draws whose convergence could be checked."
        n_passes = found["n_passes"].max()
        if len(unsettled := found.index[found["rhat"] > found["limit"]]):
            return f"The draws of {_listed(unsettled)} had not settled after {n_passes} passes."
        if not found["settled"].all():
            return "There were too few passes to judge convergence."
        if n_passes == 1:
            return "One pass was exact, as no draw rested on another."
        return (
            f"Split R-hat of the draws' means and spreads was at most {found['rhat'].max():.2f} "
            f"after {n_passes} passes, under the limit of {found['limit'].max():.2f} for chains "
            "that short."
        )

    def methods_text(self) -> str:
        """Return a paragraph on how these tables were drawn, for the methods of a paper."""
        if (settings := self.settings) is None:
            raise InputError("these draws were pickled by a release that did not keep its settings")
        schema, layout = self.description.schema, self.description.layout
        n_rows = as_table(self.original).n_rows
        shares = [
            f"{name} (n = {count:,}, {_percentage(count / n_rows)})"
            for name, count in self.n_filled.items()
        ]
        informing = [c.name for j, c in enumerate(schema.modelled) if layout.predictors[j]]
        trees = "a tree" if settings.n_trees == 1 else f"one of {settings.n_trees} trees"
        sentences = [
            f"Missing values in {n_rows:,} rows were imputed {len(self)} times by chained "
            f"equations with gpuimpute {__version__} (seed {self.seed}), assuming that they were "
            "missing at random.",
            f"The imputed variables were {_listed(shares)}." if shares else "",
            f"The candidate predictors were {_listed(informing)}." if informing else "",
            f"Each value came from a donor in the same leaf of {trees}, grown with a linear "
            "regression on a resample of the observed rows. A number kept its donor's "
            "residual from that regression, and was matched to the nearest observed value.",
            *self._design_sentences(),
            ""
            if settings.fitted_on == "these rows"
            else f"The models were fitted on {settings.fitted_on} "
            f"(n = {settings.n_rows_fitted:,}).",
            self._verdict(),
        ]
        return " ".join(filter(None, sentences))

    def _design_sentences(self) -> list[str]:
        """Describe the groups, the times and the rules."""
        schema, keys, sentences = self.description.schema, self.description.keys, []
        if keys is not None:
            groups, times = (key_names(schema, some) for some in (keys.groups, keys.times))
            if groups:
                sentences.append(f"Rows were grouped by {_listed(groups)}, with random intercepts.")
            if times:
                sentences.append(f"Neighbours in the order of {_listed(times)} were predictors.")
        for name, keys_of_rule in self.description.rules.written(schema).items():
            written = ", ".join(f"{key} = {value!r}" for key, value in keys_of_rule.items())
            sentences.append(f"The rule for {name} was {written}.")
        if censored := [schema.modelled[j].name for j in self.description.rules.censored]:
            sentences.append(
                f"The gaps of {_listed(censored)} were not taken as missing at random, but as "
                "censored, and were drawn from a Tobit regression."
            )
        return sentences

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
        check_stackable(table.names or ())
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


def worst_notes(by_table: Iterable[Mapping[str, int]]) -> Counter[str]:
    """Each kind of cell that is at odds with a rule, with its highest count in any table."""
    worst = Counter[str]()
    for notes in by_table:
        worst |= Counter(notes)
    return worst


def check_stackable(names: Any) -> None:
    """Refuse a table that already has a column which stacking would add."""
    if taken := {".imp", ".id"}.intersection(names):
        raise InputError(f"the table has a column {min(taken)!r} already; rename it")


def _percentage(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "under 0.1%"


def _listed(items: Any) -> str:
    words = [str(item) for item in items]
    if len(words) > _MOST_NAMES:
        words[_MOST_NAMES - 1 :] = [f"{len(words) - _MOST_NAMES + 1:,} others"]
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
