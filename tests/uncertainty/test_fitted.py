"""A `MultipleImputer` on new rows, in pieces, from a file, and inside validation."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpuimpute as gi


def related(n, rate=0.2, seed=0):
    """Three normal columns with correlations of 0.6: the truth, and a copy with gaps."""
    rng = np.random.default_rng(seed)
    truth = pd.DataFrame(rng.multivariate_normal([0] * 3, 0.4 * np.eye(3) + 0.6, n))
    truth.columns = ["a", "b", "c"]
    return truth, truth.mask(rng.random(truth.shape) < rate)


def mixed(n=300):
    table = related(n)[1]
    table["kind"] = pd.cut(table.a, [-9, -0.5, 0.5, 9], labels=list("xyz")).astype("string")
    table["count"] = (3 * table.b).round().astype("Int64")
    return table.assign(unit=np.arange(n) // 30, day=np.arange(n) % 30)


def assert_same(some, others):
    assert len(some) == len(others)
    for one, other in zip(some, others, strict=True):
        pd.testing.assert_frame_equal(one, other, check_exact=True)


SETTINGS = {
    "plain": {},
    "rules": {"rules": {"c": {"below": -0.5}, "a": {"max": "b + 2"}, "count": {"shift": 0.3}}},
    "sample": {"max_fit_rows": 200},
    "groups": {"group": "unit"},
    "series": {"group": "unit", "time": "day"},
}


@pytest.mark.filterwarnings("ignore::gpuimpute.GpuImputeWarning")
@pytest.mark.parametrize("name", SETTINGS)
def test_every_route_gives_the_same_draws(name, tmp_path):
    table, options = mixed(), {"max_iter": 2, "random_state": 0, **SETTINGS[name]}
    imputer = gi.MultipleImputer(2, **options)
    draws = imputer.fit_transform(table)
    assert draws[0].notna().all(axis=None) and not draws[0].equals(draws[1])
    assert_same(gi.multiple_impute(table, 2, **options), draws)
    imputer.save(tmp_path / "model")
    for other in (imputer, gi.load(tmp_path / "model"), pickle.loads(pickle.dumps(imputer))):
        assert_same(other.transform(table), draws)
    if not imputer.has_keys:
        pieces = [imputer.transform(table[k : k + 110], first_row=k) for k in (0, 110, 220)]
        assert_same([pd.concat(parts) for parts in zip(*pieces, strict=True)], draws)


@pytest.mark.parametrize("fitted_rate", [0.0, 0.2])
def test_new_rows_get_the_true_conditional_distribution(fitted_rate):
    imputer = gi.MultipleImputer(10, random_state=0).fit(related(3000, fitted_rate)[1])
    a = np.random.default_rng(1).normal(size=300)
    drawn = pd.concat(imputer.transform(pd.DataFrame({"a": a, "b": np.nan, "c": np.nan})))
    noise = drawn[["b", "c"]].sub(0.6 * drawn.a, axis=0)
    np.testing.assert_allclose(noise.cov(), [[0.64, 0.24], [0.24, 0.64]], atol=0.09)
    assert np.abs(noise.corrwith(drawn.a)).max() < 0.1


def test_one_record_comes_back_as_records():
    draws = gi.MultipleImputer(3, random_state=0).fit(mixed()).transform({"a": 2.0, "unit": 1})
    assert [one["kind"] for one in draws] == ["z"] * 3 and "3 tables of 1 x" in repr(draws)


def test_a_column_that_others_determine_is_named_early():
    truth, table = related(400, 0.4)
    table["total"] = truth.sum(axis=1).mask(np.random.default_rng(2).random(400) < 0.4)
    with pytest.warns(gi.GpuImputeWarning, match="follows almost exactly from .* Leave one"):
        draws = gi.multiple_impute(table, 10, random_state=0)
    assert draws.convergence.n_passes.max() < 40


def test_a_sample_with_few_values_of_a_column_says_so():
    table = related(3000)[1]
    table.loc[200:, "c"] = np.nan
    with pytest.warns(gi.GpuImputeWarning, match="fewer than 50 values of 'c'"):
        gi.multiple_impute(table, 2, max_fit_rows=300, max_iter=1, random_state=0)


def test_results_show_themselves_briefly_and_keep_text_as_text():
    table = related(100)[1].rename(columns={"a": "<b>a</b>"})
    draws = gi.multiple_impute(table, 4, rules={"c": {"min": -9}}, max_iter=6, random_state=7)
    for result in (draws, gi.explain_fills(table, method="rough")):
        assert len(repr(result)) < 300 and "&lt;b&gt;a" in result._repr_html_()
    for fact in ("100 rows", "4 times", "seed 7", "6 passes", "min = -9", "<b>a</b> ("):
        assert fact in draws.methods_text()


def test_validation_fits_a_model_to_each_draw_and_averages():
    truth, table = related(150)
    X, y = table[["a", "b"]], truth.c.to_numpy()
    imputer = gi.MultipleImputer(3, max_iter=1, random_state=0)
    pipeline = make_pipeline(imputer, StandardScaler(), LinearRegression())
    found = gi.estimate_accuracy(pipeline, X, y, cv=KFold(3))
    for train, test in KFold(3).split(X):
        fitted = imputer.fit_transform(X.iloc[train])
        new = imputer.transform(X.iloc[test], first_row=len(train))
        each = [
            LinearRegression().fit(one, y[train]).predict(other)
            for one, other in zip(fitted, new, strict=True)
        ]
        np.testing.assert_allclose(found.predictions[test], np.mean(each, axis=0))


def test_validation_averages_probabilities_and_wants_the_imputer_first():
    truth, table = related(150)
    X, y, imputer = table[["a", "b"]], truth.c > 0, gi.MultipleImputer(2, max_iter=1)
    found = gi.estimate_accuracy(make_pipeline(imputer, LogisticRegression()), X, y, cv=KFold(3))
    assert found.score > 0.6 and (found.predictions == (found.probabilities[:, 1] > 0.5)).all()
    with pytest.raises(gi.InputError, match="must come first"):
        gi.estimate_accuracy(make_pipeline(StandardScaler(), imputer, LogisticRegression()), X, y)


def test_the_gpu_draws_new_rows_alike_and_more_tables_cost_no_more_calls(cuda, counters):
    table, calls = mixed(60).drop(columns=["unit", "day", "count"]), []
    for m in (2, 6):
        counters.reset()
        imputer = gi.MultipleImputer(m, max_iter=1, device="cuda", random_state=0).fit(table)
        calls.append(counters.launches + counters.operations)
    assert calls[1] < 1.15 * calls[0]
    on_cpu = gi.MultipleImputer(6, max_iter=1, device="cpu", random_state=0).fit(table)
    assert_same(imputer.transform(table[:20]), on_cpu.transform(table[:20]))


def test_fitting_and_drawing_report_shares_that_rise_to_the_whole(caplog):
    with caplog.at_level("INFO", "gpuimpute"):
        gi.multiple_impute(related(600)[1], 2, max_fit_rows=300, max_iter=3, random_state=0)
    reports = [record.progress for record in caplog.records if hasattr(record, "progress")]
    for task in ("passes up to 3", "all rows"):
        shares = [report.share for report in reports if report.task == task]
        assert shares == sorted(shares) and (shares[0], shares[-1]) == (0, 1) and len(shares) > 5


def test_a_trend_keeps_an_interaction_with_the_drawn_column():
    """A plain regression, even with products among its terms, gives 0.44 here."""
    z, x, noise, chance = np.random.default_rng(0).normal(size=(4, 8000))
    y = x + z + 0.5 * x * z + noise
    table = pd.DataFrame({"z": z, "x": np.where(chance + z > 0.5, np.nan, x), "y": y})
    slopes = [
        LinearRegression().fit(np.column_stack([one.x * z, one.x, z]), y).coef_[0]
        for one in gi.multiple_impute(table, 5, random_state=0)
    ]
    assert np.mean(slopes) == pytest.approx(0.5, abs=0.025)
