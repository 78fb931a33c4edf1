"""The parts of the docstrings that all imputers share."""

import inspect
from collections.abc import Callable
from typing import TypeVar

_Documented = TypeVar("_Documented", bound=Callable[..., object])

_SHARED = {
    "{roles}": """\
categorical : columns, optional
    Exactly which numeric columns hold categories. By default it is inferred. Text always does.
columns, predictors : columns, optional
    The columns to fill, and those that may inform a fill. By default all.
target : column, optional
    The column of X that holds a label. It informs the fills, and its own gaps are filled.
group : columns, optional
    They name a row's unit: a patient, a shop, a sensor. Its other rows then inform its fills.
time : columns, optional
    Dates or numbers that order the rows, within each group. Neighbours then inform the fills.
    Several columns are the parts of one time. A level of the index serves as a column.
look_ahead : bool, default True
    False uses only earlier rows as neighbours, for the features of a forecast.
ignore : columns, optional
    They are neither filled nor consulted.
rules : dict or path, optional
    What a fill must obey, by column, such as ``{"age": {"min": 18}}``; or a TOML file of that.""",
    "{fitting}": """\
supervised : bool, default False
    Use the y of `fit` as such a label. Its completed form is then `transduction_`.
keep_last : int, default 0
    With `time`, keep so many of each group's last rows in the model, as neighbours for new rows.
add_indicator : bool, default False
    Append a flag for each column that had gaps when fitted.
effort : {"fast", "balanced", "best"}, default "balanced"
    How much time to spend for a lower error. The median and the mode take the same for all.
max_fit_rows : int or None
    Learn from a sample of this many rows when there are more. Every row is filled.""",
    "{computing}": """\
memory : int or str, optional
    A bound on workspaces, in bytes or as text such as "2GB". It never changes a result.
device : {"auto", "cpu", "cuda", "cuda:N"}, default "auto"
random_state : int or Generator, optional
n_jobs : int, optional
    CPU threads. By default all.
verbose : bool, default False
    Print progress.""",
    "{attributes}": """\
errors_ : DataFrame
    A row for each filled column: its error on hidden cells, beside the median's or the mode's.
    With `time` it is beside a line's, and has its range and the longest gap that was tested.
unlike_ : Series
    The share of each column's gaps in rows unlike any that have it. Their error is not known.
n_hidden_ : Series
    The effective number of hidden cells behind each error, which `check` needs.
capped_errors_ : DataFrame
    Also for `check`: a cap on each column's misses and its error with that cap, in encoded units.
history_ : DataFrame
    The trial's error after each pass, where the rough fix's is 1.
schema_ : Schema
    What each column was taken to be.
transduction_ : labels
    The completed y, after a supervised fit.
n_iter_, seed_, device_, forest_
    The passes, seed, device and source of forests that were used.
n_features_in_, feature_names_in_
    As in scikit-learn.""",
}


def with_shared_docs(item: _Documented) -> _Documented:
    """Write out the names in braces in a docstring."""
    text = inspect.cleandoc(item.__doc__ or "")
    for name, part in _SHARED.items():
        text = text.replace(name, part)
    item.__doc__ = text
    return item
