"""Time as people have it: in parts, in the index, and with rows that are absent."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import gpuimpute as gi
from gpuimpute.table import as_table
from gpuimpute.table.keys import KeyColumns
from gpuimpute.table.times import split_time

HOURS = pd.date_range("2023-12-20", periods=24 * 80, freq="h")
DAYS = pd.date_range("2019-12-01", periods=800)
ISO = DAYS.isocalendar().reset_index(drop=True)
PARTS = {
    "four numbers": (
        HOURS,
        {"YR": HOURS.year, "MO": HOURS.month, "DY": HOURS.day, "HR": HOURS.hour},
    ),
    "any order": (DAYS, {"obs_day": DAYS.day, "Year": DAYS.year, "month": DAYS.month_name()}),
    "no telling names": (DAYS, {"jahr": DAYS.year, "monat": DAYS.month, "tag": DAYS.day}),
    "day of the year": (DAYS, {"year": DAYS.year, "doy": DAYS.day_of_year}),
    "weeks": (DAYS, {"year": ISO.year, "week": ISO.week, "day": ISO.day}),
    "date and hour": (HOURS, {"date": HOURS.normalize(), "hour": HOURS.hour}),
    "objects": (HOURS, {"date": HOURS.date, "at": HOURS.time}),
    "text": (HOURS, {"Date": HOURS.strftime("%Y-%m-%d"), "Time": HOURS.strftime("%H.%M.%S")}),
    "twelve hours": (HOURS, {"Date": HOURS.normalize(), "Time": HOURS.strftime("%I:%M %p")}),
}


def series(times, seed=0):
    rng = np.random.default_rng(seed)
    walk = rng.normal(size=len(times)).cumsum()
    return pd.DataFrame({"at": times, "a": np.where(rng.random(len(times)) < 0.1, np.nan, walk)})


@pytest.mark.parametrize("name", PARTS)
def test_parts_give_the_time_that_pandas_split_and_absent_ones_are_spelled_alike(name):
    times, parts = PARTS[name]
    table = pd.DataFrame(parts)
    keys = KeyColumns.of(as_table(table), [], list(range(len(parts))), True)
    np.testing.assert_array_equal(
        keys.read(as_table(table)).times, (times - pd.Timestamp(0)).total_seconds()
    )
    complete = gi.add_absent_rows(table.drop(index=[5, *range(20, 90), 700]), time=list(parts))
    pd.testing.assert_frame_equal(complete, table)


def test_a_study_counts_weeks_and_days_from_its_start():
    table = as_table(pd.DataFrame({"week": [0, 0, 1, 60], "day": [0, 6, 0, 2]}))
    keys = KeyColumns.of(table, [], [0, 1], True)
    assert (keys.read(table).times / 86_400).tolist() == [0, 6, 7, 422]
    assert split_time(keys.time_cells(table).values, keys.units)["week"].tolist() == [0, 0, 1, 60]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"year": [2023, 2023], "month": [2, 2], "day": [28, 29]}, "'day' holds 29 in row 1"),
        ({"year": [2023, 2023], "month": [12, 13]}, "'month' holds 13 in row 1"),
        ({"date": DAYS[:2], "hour": [900, 930]}, "'hour' holds 900 in row 0"),
        ({"date": DAYS[:2], "at": ["10:00", "noon"]}, "'at' holds 'noon' in row 1"),
        ({"start": DAYS[:2], "end": DAYS[2:4]}, "do not make one time"),
        ({"month": [1, 2], "day": [3, 4]}, "do not make one time"),
    ],
)
def test_parts_that_make_no_time_are_named(parts, message):
    with pytest.raises(gi.InputError, match=message):
        gi.impute(pd.DataFrame(parts).assign(a=[1.0, None]), time=list(parts))


def test_every_form_of_the_keys_gives_like_fills_also_after_storing(tmp_path):
    table = pd.concat([series(HOURS[:90], k).assign(site=f"s{k}") for k in range(3)])
    table = table.sample(frac=1, random_state=0).reset_index(drop=True)
    expected = gi.RoughImputer(group="site", time="at", random_state=0).fit_transform(table)
    split = table.assign(date=table["at"].dt.normalize(), hour=table["at"].dt.hour)
    forms = [
        (table.set_index(["site", "at"]), "at"),
        (table.set_index("at"), "at"),
        (split.drop(columns="at").set_index("date"), ["date", "hour"]),
    ]
    for form, time in forms:
        gi.RoughImputer(group="site", time=time, random_state=0).fit(form).save(tmp_path / "model")
        filled = gi.load(tmp_path / "model").transform(form)
        assert filled.index.equals(form.index)
        # The trials differ, since they see other columns. A step of the walk is 1.
        assert abs(filled.a.to_numpy() - expected.a)[table.a.isna()].mean() < 0.2
    with pytest.raises(gi.InputError, match="needs 'date' as a level of its index"):
        gi.load(tmp_path / "model").transform(form.reset_index(drop=True))


def test_draws_explanations_and_the_report_take_keys_from_the_index(tmp_path):
    table = pd.concat([series(HOURS[:60], k).assign(site=k) for k in range(2)])
    table, keys = (
        table.set_index(["site", "at"]),
        {"group": "site", "time": "at", "random_state": 0},
    )
    for drawn in gi.multiple_impute(table, 2, n_estimators=2, **keys):
        assert drawn.index.equals(table.index) and drawn.a.groupby("site").diff().std() < 1.4
    intervals = gi.explain_fills(table, n_estimators=2, **keys).intervals("a")
    assert (intervals.high - intervals.low).median() < 5
    imputer = gi.RoughImputer(**keys)
    gi.impute_report(tmp_path / "page.html", table, imputer.fit_transform(table), imputer)
    assert "Fills in time" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("name", ["four numbers", "date and hour", "objects", "twelve hours"])
@pytest.mark.parametrize("n_sites", [1, 3])
def test_inspect_proposes_the_whole_time_and_no_part_of_it_as_a_group(name, n_sites):
    parts = pd.DataFrame(PARTS[name][1])
    table = pd.concat([parts.assign(a=series(HOURS, k).a, site=f"s{k}") for k in range(n_sites)])
    found = {finding.kind: finding for finding in gi.inspect(table).found}
    assert f"time={list(parts)}" in found["group" if n_sites > 1 else "time"].message
    assert ("group" in found and found["group"].column) == (n_sites > 1 and "site")


def test_inspect_finds_keys_in_the_index():
    table = pd.concat([series(HOURS[:99], k).assign(site=f"s{k}") for k in range(3)])
    assert "group='site' and time='at'" in str(gi.inspect(table.set_index(["site", "at"])).found)


@pytest.mark.parametrize(
    ("frequency", "zone"),
    [
        *((code, None) for code in ("10min", "D", "B", "W", "MS", "ME", "QE", "YS", "36h")),
        *((code, "Europe/Rome") for code in ("h", "D", "MS")),
    ],
)
def test_absent_moments_are_those_of_a_pandas_range(frequency, zone):
    times = pd.date_range("2024-03-29", periods=120, freq=frequency, tz=zone)
    full = pd.concat([pd.DataFrame({"site": k, "at": times[k:], "n": 7}) for k in range(2)])
    full, absent = full.reset_index(drop=True), [1, 2, 3, *range(40, 60), 150]
    for step in (None, frequency):
        complete = gi.add_absent_rows(full.drop(index=absent), time="at", group="site", step=step)
        pd.testing.assert_frame_equal(complete[["site", "at"]], full[["site", "at"]])
        assert np.flatnonzero(complete.n.isna()).tolist() == absent and complete.n.dtype == "Int64"


def test_rows_are_added_to_every_container_and_keep_its_order():
    full = pd.DataFrame({"day": np.repeat(np.arange(9), 2), "site": ["a", "b"] * 9, "x": 1.5})
    table, keys = full.drop(index=[4, 7, 9]), {"time": "day", "group": "site"}
    expected = full.assign(x=table.x).sort_values(["day", "site"], ignore_index=True)
    found = [
        gi.add_absent_rows(table.set_index(["day", "site"]), **keys).reset_index(),
        gi.add_absent_rows(pa.table(table.reset_index(drop=True)), **keys).to_pandas(),
        gi.add_absent_rows(pytest.importorskip("polars").from_pandas(table), **keys).to_pandas(),
    ]
    for one in found:
        assert one.day.is_monotonic_increasing
        pd.testing.assert_frame_equal(one.sort_values(["day", "site"], ignore_index=True), expected)
    array = gi.add_absent_rows(np.array([[0, 5], [0.5, 6], [1, 7], [2, 9]]), time=0)
    np.testing.assert_array_equal(array[3], [1.5, np.nan])


@pytest.mark.parametrize(
    ("spell", "rules"),
    [
        (lambda times: times.strftime("%Y-%m-%dT%H:%M"), None),
        (lambda times: times.to_period("D"), None),
        (lambda times: times.strftime("%d/%m/%Y"), {"at": {"format": "%d/%m/%Y"}}),
        (lambda times: times.strftime("%Y%m%d").astype(int), {"at": {"format": "%Y%m%d"}}),
    ],
)
def test_added_times_are_spelled_as_the_column_is(spell, rules):
    full = pd.DataFrame({"at": spell(DAYS[:70])})
    complete = gi.add_absent_rows(full.drop(index=range(28, 35)), time="at", rules=rules)
    pd.testing.assert_frame_equal(complete, full)


def test_uneven_times_and_a_mistyped_year_are_refused():
    uneven = pd.DataFrame({"at": np.random.default_rng(0).exponential(size=99).cumsum()})
    with pytest.raises(gi.InputError, match="no usual step"):
        gi.add_absent_rows(uneven, time="at")
    mistyped = pd.DataFrame({"at": [*HOURS[:50], pd.Timestamp("2204-01-01")]})
    with pytest.raises(gi.InputError, match="follows row 49"):
        gi.add_absent_rows(mistyped, time="at")


def test_a_run_says_when_a_regular_series_lacks_rows():
    table = series(HOURS[:200]).drop(index=[*range(50, 98), 133])
    with pytest.warns(gi.GpuImputeWarning, match="49 are absent, and up to 48 in a row"):
        gi.impute(table, time="at", method="rough")
