"""Choose observed cells to hide, under four mechanisms of missingness."""

from collections.abc import Sequence

import numpy as np
from scipy.stats import rankdata

MECHANISMS = ("mcar", "mar", "mnar", "patterns")

# The cell at the top of the deciding column is e**3, about 20, times as likely to be drawn as
# the one at the bottom.
LOG_ODDS_SPAN = 3.0


def _log_odds(values: np.ndarray, n_levels: int, rng: np.random.Generator) -> np.ndarray:
    """Rise with the rank of a value, and are neutral at a gap. Levels get a random order."""
    seen = ~np.isnan(values)
    keys = values[seen]
    if n_levels:
        keys = rng.permutation(n_levels)[keys.astype(np.intp)]
    log_odds = np.zeros(len(values))
    log_odds[seen] = LOG_ODDS_SPAN * ((rankdata(keys) - 0.5) / len(keys) - 0.5)
    return log_odds


def draw_mask(
    values: np.ndarray,
    n_levels: np.ndarray,
    columns: Sequence[int],
    mechanism: str,
    rate: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return an (n, p) bool mask over ``rate`` of the observed cells of each of ``columns``.

    ``values`` is the (n, p) encoded matrix. At least one cell of a column is hidden and one kept.

    Under "mar" the columns are hidden one after another, each by what is still visible of a
    column before it, so no hidden value ever decides anything. If every column is to have gaps,
    the first has nothing before it and is hidden completely at random.
    """
    n_rows, n_columns = values.shape
    hidden = np.zeros((n_rows, n_columns), dtype=bool)
    if mechanism == "patterns":
        return _copy_patterns(np.isnan(values), columns, rate, rng)
    settled = sorted(set(range(n_columns)) - set(columns))
    for j in rng.permutation(columns):
        keys = np.asarray(rng.gumbel(size=n_rows))
        if mechanism == "mnar":
            keys += _log_odds(values[:, j], n_levels[j], rng)
        elif mechanism == "mar" and settled:
            driver = settled[rng.integers(len(settled))]
            visible = np.where(hidden[:, driver], np.nan, values[:, driver])
            keys += _log_odds(visible, n_levels[driver], rng)
        rows = np.flatnonzero(~np.isnan(values[:, j]))
        count = min(max(1, round(rate * len(rows))), len(rows) - 1)
        # The largest Gumbel keys are a weighted sample without replacement.
        hidden[rows[np.argpartition(-keys[rows], count)[:count]], j] = True
        settled.append(j)
    return hidden


def _copy_patterns(
    gaps: np.ndarray, columns: Sequence[int], rate: float, rng: np.random.Generator
) -> np.ndarray:
    """Give `rate` of the rows the gaps of a random incomplete row. Each column gets some."""
    models = np.flatnonzero(gaps[:, columns].any(axis=1))
    chosen = rng.choice(len(gaps), max(1, round(rate * len(gaps))), replace=False)
    hidden = np.zeros_like(gaps)
    hidden[chosen] = gaps[rng.choice(models, len(chosen))]
    for j in columns:
        if not (hidden[:, j] & ~gaps[:, j]).any():
            hidden[rng.choice(np.flatnonzero(~gaps[:, j]))] |= gaps[
                rng.choice(np.flatnonzero(gaps[:, j]))
            ]
    hidden &= ~gaps
    for j in np.flatnonzero(hidden.any(axis=0) & (hidden | gaps).all(axis=0)).tolist():
        hidden[hidden[:, j].argmax(), j] = False
    return hidden
