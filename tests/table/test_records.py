"""A dict or a list of dicts in, and the same out."""

import copy
import datetime as dt
import json
from pathlib import Path

import pandas as pd
import pytest

import gpuimpute as gi

PENGUINS = pd.read_csv(Path(__file__).parents[2] / "examples" / "penguins.csv")


@pytest.fixture(scope="module")
def imputer():
    return gi.AutoImputer(n_estimators=4, random_state=0).fit(PENGUINS)


def test_records_get_the_fills_of_a_frame(imputer):
    frame = PENGUINS[:12]
    records = json.loads(frame.to_json(orient="records"))
    given, expected = copy.deepcopy(records), imputer.transform(frame).to_dict("records")
    assert json.loads(json.dumps(imputer.transform(records))) == expected
    assert imputer.transform(records[3]) == expected[3] and records == given


def test_a_key_that_is_left_out_is_a_gap_and_another_key_passes_through(imputer):
    found = imputer.transform({"request": [7], "species": "Gentoo", "body_mass_g": 5000})
    assert found["request"] == [7] and set(found) == {"request", *PENGUINS}
    assert found["island"] == "Biscoe" and type(found["body_mass_g"]) is int


def test_a_whole_number_in_another_record_does_not_round_a_fill(imputer):
    alone = imputer.transform({"species": "Adelie"})
    assert imputer.transform([{"species": "Adelie"}, {"bill_depth_mm": 18}])[0] == alone


def test_records_can_be_fitted_on():
    rows = [
        {"n": 1, "day": dt.date(2024, 1, 1)},
        {"n": 4, "day": None},
        {"day": dt.date(2024, 1, 5)},
    ]
    filled = gi.impute(rows, method="rough", add_indicator=True)
    assert filled[1]["day"] == dt.date(2024, 1, 3) and 2 <= filled[2]["n"] <= 3
    assert [row["missingindicator_n"] for row in filled] == [False, False, True]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"Species": "Adelie"}, "'Species' is not a fitted column.*'species'"),
        ({"species": ["Adelie", "Gentoo"]}, "dict of columns"),
        ([{"species": "Adelie"}, [1]], "mixes dicts"),
        ({"body_mass_g": "heavy"}, "'heavy'"),
    ],
)
def test_bad_records_are_refused(imputer, given, message):
    with pytest.raises(gi.InputError, match=message):
        imputer.transform(given)


@pytest.mark.parametrize("with_text", [True, False])
@pytest.mark.parametrize("add_indicator", [True, False])
def test_one_row_as_a_series_gets_the_fills_of_its_frame(with_text, add_indicator):
    frame = pd.DataFrame({"a": [1.0, None, 4.0, 8.0], "b": [None, 2.5, 3.5, 9.5]})
    if with_text:
        frame["c"] = ["x", None, "x", "y"]
    imputer = gi.RoughImputer(add_indicator=add_indicator).fit(frame)
    found, expected = imputer.transform(frame.iloc[1]), imputer.transform(frame).iloc[1]
    assert isinstance(found, pd.Series) and found.name == 1
    assert found.to_dict() == expected.to_dict()
