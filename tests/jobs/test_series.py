"""A table with groups is filled in pieces, with the fills that it gets in memory."""

import numpy as np
import pandas as pd
import pytest

import gpuimpute as gi
from gpuimpute.imputation.base import Engine
from gpuimpute.jobs.series import piece_bounds
from tests.cli.conftest import command  # noqa: F401
from tests.imputation.test_series import KEYS, panel

OPTIONS = {"max_fit_rows": 600, "effort": "fast", "random_state": 0, **KEYS}
FLAGS = "--group unit --time day --seed 0 --max-fit-rows 600 --effort fast --memory 1MB"


def shops(together):
    """Forty series. If they move `together`, each piece needs the readings of all the others."""
    table = panel(n_units=40, n_days=60, run=2)[1]
    shared = np.tile(np.random.default_rng(1).normal(0, 3, 60), 40)
    return table.assign(
        walk=table.walk + shared * together, unit=table.unit.mask(table.index == 70)
    )


@pytest.mark.parametrize("seed", range(20))
def test_no_piece_splits_a_group_and_no_cut_is_missed(seed):
    rng = np.random.default_rng(seed)
    groups = np.where(
        rng.random(60) < 0.1, 0, (np.arange(60) // 5 + (rng.random(60) < 0.1)) * 2 + 1
    )
    bounds = piece_bounds(np.split(groups, np.sort(rng.integers(0, 60, 3))), range(1, 60))
    is_cut = [set(groups[:k]) & set(groups[k:]) <= {0} for k in range(61)]
    assert set(bounds) <= set(np.flatnonzero(is_cut))
    assert all(k in bounds for k in range(1, 60) if is_cut[k] and groups[k] != groups[k - 1])


@pytest.mark.filterwarnings("ignore:Rows that lack", "ignore:The rows come")
@pytest.mark.parametrize("together", [False, True])
def test_files_folders_and_dask_fill_piece_by_piece(together, command, tmp_path, monkeypatch):  # noqa: F811
    dd, table = pytest.importorskip("dask.dataframe"), shops(together)
    imputer = gi.AutoImputer(**OPTIONS)
    expected = imputer.fit_transform(table)
    assert imputer.fills_groups_apart and imputer.compares_groups == together

    sizes, fill = [], Engine.fill
    monkeypatch.setattr(
        Engine, "fill", lambda self, X, *rest: sizes.append(len(X)) or fill(self, X, *rest)
    )
    table.to_parquet("in.parquet")
    (tmp_path / "in").mkdir()
    for first in range(0, len(table), 1000):  # These bounds fall within groups.
        table[first : first + 1000].to_parquet(f"in/{first:04}.parquet", index=False)
    command(f"impute in.parquet -o out.parquet {FLAGS}")
    command(f"impute in -o out {FLAGS}")
    (tmp_path / "out/1000.parquet").unlink()
    command(f"impute in -o out --resume {FLAGS}")
    lazy = gi.impute(dd.from_pandas(table, npartitions=7), **OPTIONS)
    for found in (pd.read_parquet("out.parquet"), pd.read_parquet("out"), lazy.compute()):
        pd.testing.assert_frame_equal(found, expected, check_dtype=False, check_exact=True)
    assert max(sizes) <= 420


@pytest.mark.filterwarnings("ignore:Rows that lack", "ignore:The rows come")
def test_workers_and_a_table_sorted_by_time_give_the_same_fills(command):  # noqa: F811
    pytest.importorskip("distributed")
    table = shops(together=True)
    for rows, flags in ((table, "--workers 1"), (table.sort_values("day", ignore_index=True), "")):
        rows.to_parquet("in.parquet")
        command(f"impute in.parquet -o out.parquet {FLAGS} {flags}")
        found, expected = pd.read_parquet("out.parquet"), gi.impute(rows, **OPTIONS)
        pd.testing.assert_frame_equal(found, expected, check_dtype=False, check_exact=True)
