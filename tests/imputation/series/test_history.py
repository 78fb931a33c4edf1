"""New rows of a series, and what a run says of its errors and its long gaps."""

import numpy as np
import pandas as pd
import pytest

import gpuimpute as gi
from tests.cli.conftest import command  # noqa: F401
from tests.imputation.series.test_smoother import twinned_stations
from tests.imputation.test_series import KEYS, error, panel


def test_one_row_at_a_time_is_filled_as_with_its_history(tmp_path):
    _, table = panel(n_units=3, n_days=100)
    is_past = table.day < "2024-04-01"
    options = {"look_ahead": False, "n_estimators": 2, "random_state": 0, **KEYS}
    gi.AutoImputer(keep_last=100, **options).fit(table[is_past]).save(tmp_path / "model")
    plain, stored = gi.AutoImputer(**options).fit(table[is_past]), gi.load(tmp_path / "model")
    new, filled = table[~is_past].sort_values("day"), []
    for number in range(len(new)):
        filled.append(stored.transform(new.iloc[[number]]))
        stored.remember(new.iloc[[number]])
    pd.testing.assert_frame_equal(pd.concat(filled), plain.transform(table).loc[new.index])
    pd.testing.assert_frame_equal(stored.transform(table), plain.transform(table))


def test_a_few_kept_rows_do_as_well_as_all_and_only_those_are_kept():
    truth, table = panel(n_units=40, n_days=60)
    is_new = table.day == table.day.max()
    imputer = gi.RoughImputer(keep_last=5, max_fit_rows=1000, random_state=0, **KEYS)
    new = table[is_new].assign(walk=np.nan)
    assert error(imputer.fit(table[~is_new]).transform(new), truth[is_new], new) < 1.4
    assert len(imputer.description_.history.times) == 40 * 5
    imputer.set_params(keep_last=0).fit(table[~is_new])
    assert error(imputer.transform(new), truth[is_new], new) > 2.5
    with pytest.raises(gi.InputError, match="keeps no rows"):
        imputer.remember(new)


@pytest.mark.filterwarnings("ignore::gpuimpute.GpuImputeWarning")
def test_rules_about_runs_see_the_kept_readings():
    """Site 0 was last read an hour before the new rows, and site 1 five hours before them."""
    site, hour = np.divmod(np.arange(80), 40)
    table = pd.DataFrame({"site": site, "hour": hour, "meter": np.minimum(hour, 30) + 0.5})
    table["level"] = np.where((site == 1) & (hour > 35), np.nan, np.sin(hour))
    rules = {"meter": {"monotone": "increasing"}, "level": {"max_gap": 3}}
    imputer = gi.RoughImputer(group="site", time="hour", keep_last=9, rules=rules, random_state=0)
    new = pd.DataFrame({"site": [0, 1, 1], "hour": [40, 40, 41], "meter": [np.nan, np.nan, 20]})
    filled = imputer.fit(table).transform(new.assign(level=[np.nan, np.nan, 0]))
    assert filled.level.isna().tolist() == [False, True, False]
    # The meter of site 1 has been reset since its last reading, so no value is sure to be right.
    assert filled.meter[0] >= 30.5 and np.isnan(filled.meter[1])


def test_a_network_uses_the_kept_rows_of_other_stations():
    truth, table = twinned_stations(4, 300)
    imputer = gi.AutoImputer(
        group="station", time="hour", keep_last=20, n_estimators=2, random_state=0
    )
    imputer.fit(table[table.hour < 290]).remember(truth[(truth.hour >= 290) & (truth.station > 0)])
    silent = truth[(truth.hour >= 290) & (truth.station == 0)]
    assert (
        error(imputer.transform(silent.assign(level=np.nan)), silent, silent * np.nan, "level")
        < 0.4
    )


def test_the_command_adds_rows_in_the_files_spelling_and_remembers(command, tmp_path):  # noqa: F811
    def write(name, hours):
        lines = [f"{13 + h // 24}/03/2004;{h % 24:02}.00.00;{h // 2},{h % 2 * 5}" for h in hours]
        (tmp_path / name).write_text("\n".join(["Date;Time;v", *lines, ""]))
        return (tmp_path / name).read_text()

    expected = write("in.csv", range(72))
    write("in.csv", [*range(22), *range(26, 72)])
    flags = "--time Date --time Time --method rough --seed 0 --save-model m --keep-last 9"
    command(f"impute in.csv -o out.csv --add-rows {flags}")
    assert (tmp_path / "out.csv").read_text() == expected
    write("new.csv", range(72, 80))
    said = command("apply m new.csv -o new-out.csv --remember").out
    assert "Wrote new-out.csv, m." in said and "outside the fitted range: v (8)." in said
    assert gi.load("m").description_.history.times.tolist() == [3600 * h for h in range(71, 80)]


def test_dotted_hours_and_a_code_with_a_decimal_comma_cause_no_warning(command, tmp_path):  # noqa: F811
    lines = [f"13/03/2004;{h:02}.00.00;{-200 if h == 9 else h % 7},0" for h in range(24)]
    (tmp_path / "in.csv").write_text("\n".join(["Date;Time;v", *lines, ""]))
    (tmp_path / "rules.toml").write_text("v = {missing = [-200]}")
    flags = "--time Date --time Time --method rough --rules rules.toml --seed 0 --json"
    summary = command(f"impute in.csv -o out.csv {flags}").summary
    assert summary["n_filled"] == 1 and not summary["warnings"]


def test_the_baseline_of_a_series_is_a_line_and_the_error_has_a_range():
    truth, table = panel(n_units=30, run=4)
    imputer = gi.RoughImputer(random_state=0, **KEYS)
    filled, stated = imputer.fit_transform(table), imputer.errors_.loc["walk"]
    line = table.groupby("unit").walk.transform(lambda x: x.interpolate(limit_direction="both"))
    assert stated.baseline_error == pytest.approx(
        error(table.assign(walk=line), truth, table), 0.25
    )
    assert stated.error_low < error(filled, truth, table) < stated.error_high < 1.6 * stated.error


def test_only_a_gap_far_longer_than_any_tested_is_named(recwarn):
    table = panel(n_units=1, n_days=400, run=4)[1].drop(columns=["unit", "trait"])
    options = {"time": "day", "method": "rough", "random_state": 0}
    gi.impute(table, **options)
    table.loc[100:, "walk"] = np.nan
    gi.impute(table, rules={"walk": {"max_gap": "9D"}}, **options)
    assert not [w for w in recwarn if "far longer" in str(w.message)]
    days = 399 - table.walk.last_valid_index()
    with pytest.warns(gi.GpuImputeWarning, match=rf"far longer.*: 'walk' \({days} days\)\. "):
        gi.impute(table, **options)
