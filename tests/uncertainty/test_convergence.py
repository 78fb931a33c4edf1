"""Draws of columns that go missing together, their traces, and the stacked table."""

import numpy as np
import pandas as pd
import pytest

import gpuimpute as gi
from gpuimpute.uncertainty import convergence
from gpuimpute.uncertainty.convergence import rhat
from tests.cli.conftest import command  # noqa: F401


def readings(seed, n=400):
    """y = x + noise, where x has two near copies that are missing in the same rows."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n)
    copies = {name: x + 0.05 * rng.normal(size=n) for name in "ab"}
    table = pd.DataFrame({"x": x, **copies, "y": x + rng.normal(size=n)})
    table.loc[rng.random(n) < 0.4, ["x", "a", "b"]] = np.nan
    return table


def test_near_copies_that_are_missing_together_keep_their_slope():
    slopes = [
        np.polyfit(drawn.x, drawn.y, 1)[0]
        for seed in range(8)
        for drawn in gi.multiple_impute(readings(seed), 3, random_state=seed)
    ]
    assert np.mean(slopes) == pytest.approx(1, abs=0.06)


def test_rhat_is_gelman_and_rubins_on_split_chains():
    traces = np.random.default_rng(0).normal(size=(10, 4, 1, 1)).repeat(2, axis=3)
    halves = np.concatenate([traces[2:6, :, 0, 0], traces[6:, :, 0, 0]], axis=1)
    within, between = halves.var(axis=0, ddof=1).mean(), 4 * halves.mean(axis=0).var(ddof=1)
    assert rhat(traces)[0] == pytest.approx(np.sqrt((3 / 4 * within + between / 4) / within))
    for unsettled in (5.0 * np.arange(4)[:, None, None], 2.0 * np.arange(10).reshape(-1, 1, 1, 1)):
        found, limit = rhat(traces + unsettled)
        assert rhat(traces)[0] < limit < found


def test_the_last_trace_describes_the_tables():
    table = readings(0) * 3 + 100
    draws = gi.multiple_impute(table, 3, random_state=0)
    last = draws.traces[draws.traces["column"] == "x"].groupby("table").last()
    drawn = np.array([each.x[table.x.isna()] for each in draws])
    np.testing.assert_allclose(last[["mean", "spread"]].T, [drawn.mean(axis=1), drawn.std(axis=1)])
    assert draws.convergence.index.tolist() == ["x", "a", "b"] and draws.convergence.settled.all()


def test_draws_that_do_not_settle_get_more_passes_and_then_a_warning(monkeypatch):
    monkeypatch.setattr(convergence, "rhat", lambda traces: (np.full(traces.shape[2], 2.0), 1.5))
    with pytest.warns(
        gi.GpuImputeWarning, match="'x', 'a', 'b', 'y' have not settled after 40 passes"
    ):
        draws = gi.multiple_impute(
            readings(0, 60).assign(a=0.0, b=0.0).mask(np.eye(60, 4) > 0),
            2,
            n_estimators=2,
            random_state=0,
        )
    assert not draws.convergence.settled.any()


def test_the_stacked_table_holds_the_input_and_each_draw(command, tmp_path):  # noqa: F811
    table = readings(1, 80).round(3)
    draws = gi.multiple_impute(table, 2, random_state=5)
    long = draws.to_long()
    for (_, part), expected in zip(long.groupby(".imp"), [table, *draws], strict=True):
        assert part[".id"].tolist() == list(range(1, 81))
        np.testing.assert_array_equal(part[table.columns], expected)
    given, stacked, page = (tmp_path / name for name in ("in.csv", "out.csv", "page.html"))
    table.to_csv(given, index=False)
    command(
        "impute", given, "-o", stacked, "--draws", 2, "--stacked", "--seed", 5, "--report", page
    )
    pd.testing.assert_frame_equal(pd.read_csv(stacked), long, atol=1e-3)
    assert page.read_text().count("<img") + page.read_text().count("<svg") >= 2


def test_tables_with_nothing_to_model_come_back():
    table = readings(0, 30).assign(day=np.arange(30))
    assert gi.multiple_impute(table, 2, ignore=list(table))[1].equals(table)
    table["a"] = 2 * table.day.where(table.day == 3)
    for options in ({}, {"time": "day"}):
        fills = gi.explain_fills(table, rules={"a": {"equals": "2 * day"}}, **options)
        assert len(fills.intervals()) == table.isna().sum().sum()
