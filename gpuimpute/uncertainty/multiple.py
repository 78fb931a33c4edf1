"""Multiple imputation in one call: several tables, whose differences carry the uncertainty."""

from __future__ import annotations

from gpuimpute.imputation.fitted import DEFAULT_FIT_ROWS
from gpuimpute.parameters import checking_options
from gpuimpute.rules.written import RulesLike
from gpuimpute.seeds import SeedLike
from gpuimpute.table import Columns, TableLike
from gpuimpute.uncertainty.draws import Draws
from gpuimpute.uncertainty.engine import MultipleEngine, warn_of_draws

# Pickles of an earlier release look for `Draws` here.
__all__ = ["Draws", "multiple_impute"]


@checking_options
def multiple_impute(
    X: TableLike,
    m: int = 5,
    *,
    n_estimators: int = 1,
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
    max_fit_rows: int | None = DEFAULT_FIT_ROWS,
    memory: int | str | None = None,
    device: str = "auto",
    random_state: SeedLike = None,
    n_jobs: int | None = None,
    verbose: bool = False,
) -> Draws:
    """Return `m` copies of `X` whose gaps hold random donors' values. Analyse each, then `pool`.

    This is the short form of ``MultipleImputer(m, ...).fit_transform(X)``, which describes the
    options. It gives the same tables, and is quicker because it keeps no model for new rows.

    Parameters
    ----------
    X : table
        It should hold every column of the later analysis, the outcome too.
    m : int, default 5
        The number of tables.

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
    options = {name: value for name, value in locals().items() if name != "X"}
    draws = MultipleEngine(**options).fit_draw(X, keep_model=False)
    warn_of_draws(draws)
    return draws
