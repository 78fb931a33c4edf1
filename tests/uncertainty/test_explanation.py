import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import gpuimpute as gi

PENGUINS = pd.read_csv("examples/penguins.csv")


@pytest.fixture(scope="module")
def simulated():
    """Noise in y grows with x, and the chance of "yes" is known."""
    rng = np.random.default_rng(0)
    x = rng.random(3000)
    truth = pd.DataFrame({"x": x, "y": 3 * x + x * rng.normal(size=3000)})
    truth["answer"] = np.where(rng.random(3000) < expit(6 * x - 3), "yes", "no")
    hidden = rng.random(truth.shape) < [0, 0.3, 0.3]
    return truth, gi.explain_fills(truth.mask(hidden), random_state=0)


@pytest.mark.parametrize("confidence", [0.5, 0.9])
def test_intervals_cover_and_follow_the_noise(simulated, confidence):
    truth, explanation = simulated
    found = explanation.intervals(confidence=confidence).join(truth, on="row")
    assert found["y"].between(found["low"], found["high"]).mean() == pytest.approx(
        confidence, abs=2.5 * np.sqrt(confidence * (1 - confidence) / 200)
    )
    assert found["fill"].between(found["low"], found["high"]).all()
    np.testing.assert_array_equal(found["fill"], explanation.table["y"][found["row"]])
    width = found["high"] - found["low"]
    assert width[found["x"] > 0.7].mean() > 3 * width[found["x"] < 0.3].mean()


def test_probabilities_are_near_the_true_ones_and_are_the_donors_votes(simulated):
    truth, explanation = simulated
    found = explanation.probabilities("answer")
    np.testing.assert_allclose(found.sum(axis=1), 1)
    assert (found["yes"] - expit(6 * truth["x"][found.index] - 3)).abs().mean() < 0.1
    donors = explanation.donors(found.index[0], "answer")
    assert donors["weight"].is_monotonic_decreasing and not donors["row"].isin(found.index).any()
    assert donors["value"].tolist() == truth["answer"][donors["row"]].tolist()
    votes = donors["weight"][donors["value"] == "yes"].sum()
    assert votes == pytest.approx(found["yes"].iloc[0])


def test_a_row_that_lacks_more_gets_a_wider_interval():
    rng = np.random.default_rng(0)
    table = rng.normal(size=(1000, 1)) + 0.2 * rng.normal(size=(1000, 2))
    table[:100, 0] = table[:50, 1] = np.nan
    found = gi.explain_fills(table, random_state=0).intervals(0)
    width = found["high"] - found["low"]
    assert width[:50].mean() > 2 * width[50:].mean()


def test_intervals_cover_when_related_columns_are_missing_together():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(3000, 1)) + rng.normal(size=(3000, 4)) * [0.1, 0.1, 0.1, 2]
    table = truth.copy()
    table[:500, :3] = np.nan
    found = gi.explain_fills(table, random_state=0).intervals()
    true = truth[found["row"], found["column"]]
    assert 0.85 < ((found["low"] <= true) & (true <= found["high"])).mean() < 0.95


@pytest.mark.parametrize("usual", [0.0, 0.5, 1.0])
def test_intervals_cover_a_column_that_one_value_nearly_fills(usual, monkeypatch):
    rng = np.random.default_rng(0)
    truth = rng.random((2000, 3))
    truth[rng.random(2000) < 0.97, 0] = usual
    table = truth.copy()
    table[:400, 0] = np.nan
    fills = gi.explain_fills(table, random_state=0)
    # The worst case: the second run gives that value exactly, and the first its mean.
    guesses = np.broadcast_to(np.nanmedian(fills._values, axis=0), table.shape)
    monkeypatch.setattr(fills, "_guesses", guesses)
    fills._fills[:400, 0] = np.nanmean(fills._values[:, 0])
    found = fills.intervals()
    assert ((found["low"] <= truth[:400, 0]) & (truth[:400, 0] <= found["high"])).mean() > 0.9


def test_the_table_is_imputes_and_types_are_kept():
    table = PENGUINS.astype({"body_mass_g": "Int64"})
    start = pd.Timestamp("2009-01-01", tz="Europe/Oslo")
    table["seen"] = start + pd.to_timedelta(table["flipper_length_mm"], "h")
    options = {"method": "proximity", "target": "species", "random_state": 3}
    explanation = gi.explain_fills(table, **options)
    pd.testing.assert_frame_equal(explanation.table, gi.impute(table, **options))
    assert explanation.intervals("body_mass_g")["low"].dtype.kind == "i"
    assert explanation.intervals("seen")["fill"].tolist() == list(
        explanation.table["seen"][[3, 271]]
    )
    assert len(explanation.intervals()) == 10


def test_too_few_rows_give_the_observed_range():
    found = gi.explain_fills(np.array([[1.5], [4.5], [2.5], [np.nan]])).intervals()
    assert found[["row", "low", "high"]].to_numpy().tolist() == [[3, 1.5, 4.5]]
    assert gi.explain_fills(np.eye(3)).intervals().empty


def test_devices_agree(cuda):
    table = PENGUINS.iloc[3::4, [0, 2, 5]]
    on_cpu, on_gpu = (
        gi.explain_fills(table, method="rough", device=d, random_state=0).intervals("body_mass_g")
        for d in ("cpu", "cuda")
    )
    pd.testing.assert_frame_equal(on_cpu, on_gpu, check_exact=True)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda e: e.intervals("sex"), "categorical; ask for its probabilities"),
        (lambda e: e.intervals(confidence=90), "confidence=90"),
        (lambda e: e.probabilities("body_mass_g"), "numeric; ask for its intervals"),
        (lambda e: e.probabilities("island"), "nothing was filled in column 'island'"),
        (lambda e: e.donors(0, "sex"), "was observed"),
        (lambda e: e.donors(999, "sex"), "row=999"),
        (lambda e: e.donors(3, "wing"), "no column 'wing'"),
    ],
)
def test_bad_questions_are_named(ask, message):
    with pytest.raises(gi.InputError, match=message):
        ask(gi.explain_fills(PENGUINS, method="rough"))
