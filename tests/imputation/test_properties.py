"""What holds for every table, tried on generated ones."""

import copy
import warnings

import numpy as np
import pandas as pd
import pytest

from tests.imputation.imputers import every_imputer, quietly
from tests.table.tables import CONTAINERS, PANDAS_ONLY, PORTABLE, assert_filled, cells, hide

ODD = {
    "identifier": lambda z: pd.Series([f"row {i}" for i in range(len(z))]),
    "constant": lambda z: np.full(len(z), -2.5),
    "heavy tail": lambda z: np.tan(z * 3.14 - 1.57) ** 5,
}


def generate(seed):
    """A table of random size, dtypes, dependence and gaps, in a random container."""
    rng = np.random.default_rng(seed)
    container = list(CONTAINERS)[rng.integers(len(CONTAINERS))] if seed % 2 else "pandas"
    makers = PORTABLE | ODD | (PANDAS_ONLY if container == "pandas" else {})
    n_rows = rng.choice([1, 2, 3, 7, 30, 120])
    shared = rng.random(n_rows)
    columns = {}
    for i, name in enumerate(rng.choice(list(makers), rng.integers(1, 8))):
        z = np.where(rng.random(n_rows) < rng.random(), shared, rng.random(n_rows))
        rate = rng.choice([0, 0.05, 0.3, 0.3, 0.6, 0.9, 1])
        columns[f"{name} {i}"] = hide(pd.Series(makers[name](z)), rng.random(n_rows) < rate)
    return CONTAINERS[container](pd.DataFrame(columns))


@every_imputer
@pytest.mark.parametrize("seed", range(40))
def test_only_gaps_change_and_none_is_left_unreported(make, seed):
    X = generate(seed)
    before = copy.deepcopy(cells(X))
    imputer = make(random_state=seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = imputer.fit_fill(X)
    assert cells(X) == before
    assert all(warning.category.__name__ == "GpuImputeWarning" for warning in caught)

    skipped = imputer.schema_.skipped
    left = [column.position for column in skipped]
    assert_filled(X, result.table, left)
    assert_filled(X, quietly(imputer.transform, X), left)
    assert np.sum(result.n_left) == sum(column.count(None) for column in cells(result.table))
    assert np.sum(result.n_left) + np.sum(result.n_filled) == sum(c.count(None) for c in before)
    for column in skipped:
        assert column.name.startswith("identifier") or set(before[column.position]) == {None}
        if None in before[column.position]:
            assert any(repr(column.name) in str(warning.message) for warning in caught)

    assert cells(quietly(make(random_state=seed).fit_transform, X)) == cells(result.table)
