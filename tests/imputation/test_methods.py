"""How well the methods fill, beside scikit-learn and the rough fix, and what they report."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.impute import KNNImputer, SimpleImputer

import gpuimpute as gi

EXAMPLES = Path(__file__).parents[2] / "examples"
IMPUTERS = [gi.ProximityImputer, gi.ColumnwiseImputer, gi.AutoImputer]


def hide(table, rate=0.2, seed=0):
    return table.mask(np.random.default_rng(seed).random(table.shape) < rate)


def numeric_error(filled, truth, masked):
    numbers = truth.select_dtypes("number")
    filled = pd.DataFrame(filled, truth.index, masked.columns)[numbers.columns]
    misses = ((filled - numbers) / numbers.std()).to_numpy()
    return np.mean(misses[masked[numbers.columns].isna().to_numpy()] ** 2)


def simulated(n, seed=0):
    rng = np.random.default_rng(seed)
    u, v = rng.normal(size=(2, n))
    signals = {"a": u, "b": np.sin(2 * u), "c": u * v, "d": v, "e": 2 * v - u, "f": np.abs(v)}
    table = pd.DataFrame(signals) + 0.15 * rng.normal(size=(n, 6))
    return table.assign(kind=np.select([u > 0.8, v > 0.5], ["high", "wide"], "plain"))


@pytest.fixture(scope="module")
def iris():
    table = pd.read_csv(EXAMPLES / "iris.csv")
    return table.iloc[:, :4], table.iloc[:, 4]


@pytest.mark.parametrize("imputer", IMPUTERS)
def test_beats_nearest_neighbours_and_leaves_no_category_at_its_mode(imputer):
    truth = simulated(1500)
    masked = hide(truth)
    filled = imputer(random_state=0).fit_transform(masked)
    numbers = masked.drop(columns="kind")
    peer = numeric_error(KNNImputer(n_neighbors=10).fit_transform(numbers), truth, numbers)
    assert numeric_error(filled, truth, masked) < 0.8 * peer
    gaps = masked["kind"].isna()
    assert (filled["kind"] != truth["kind"])[gaps].mean() < 0.4 * (truth["kind"] != "plain").mean()


@pytest.mark.parametrize("imputer", IMPUTERS)
def test_new_rows_are_filled_as_well_as_fitted_rows(imputer):
    truth, new = simulated(2000), simulated(2000, seed=1)
    model = imputer(random_state=0)
    fitted = model.fit_transform(hide(truth))
    pd.testing.assert_frame_equal(model.transform(hide(truth)), fitted, check_exact=True)
    error = numeric_error(model.transform(hide(new)), new, hide(new))
    assert error < 1.2 * numeric_error(fitted, truth, hide(truth))


@pytest.mark.parametrize("method", ["proximity", "columnwise", "auto"])
@pytest.mark.parametrize("target", [None, "kind"])
def test_threads_memory_and_keeping_the_model_change_no_fill(method, target):
    masked = hide(simulated(600)).assign(d=simulated(600)["d"], g=np.arange(600) % 3 == 0)
    options = {"target": target, "n_estimators": 12, "random_state": 0}
    quick = gi.impute(masked, method=method, n_jobs=3, **options)
    model = getattr(gi, f"{method.title()}Imputer")(n_jobs=1, memory="200KB", **options)
    pd.testing.assert_frame_equal(model.fit(masked).transform(masked), quick, check_exact=True)


@pytest.mark.parametrize("imputer", [gi.RoughImputer, *IMPUTERS])
def test_reported_errors_are_close_to_the_true_ones(imputer):
    truth = simulated(5000).assign(e=lambda table: 1000 * table["e"])
    masked, model = hide(truth), imputer(random_state=0)
    filled = model.fit_transform(masked)
    numbers = truth.columns[:-1]
    true = ((filled[numbers] - truth[numbers])[masked[numbers].isna()] ** 2).mean() ** 0.5
    assert 0.95 < (model.errors_["error"][numbers] / true).median() < 1.25
    assert model.errors_["n_filled"].tolist() == masked.isna().sum().tolist()
    assert model.errors_["metric"].tolist() == ["rmse"] * 6 + ["share wrong"]


@pytest.mark.parametrize("seed", range(3))
def test_noise_is_filled_no_worse_than_by_mean_and_mode(seed):
    rng = np.random.default_rng(seed)
    truth = pd.DataFrame({f"x{i}": rng.gamma(1 + i, size=1000) for i in range(6)})
    numbers = truth.columns
    truth = truth.assign(**{f"k{i}": rng.choice(list("aaabbc"), 1000) for i in range(3)})
    masked = hide(truth, seed=seed + 10)
    filled = gi.impute(masked, random_state=seed)
    means = SimpleImputer().fit_transform(masked[numbers])
    assert numeric_error(filled, truth, masked) < 1.03 * numeric_error(
        means, truth, masked[numbers]
    )
    wrong = (filled != truth).drop(columns=numbers).sum().sum()
    assert (
        wrong
        < 1.03
        * (masked.drop(columns=numbers).fillna("a") != truth.drop(columns=numbers)).sum().sum()
    )


def test_a_wide_table_finds_each_columns_partner():
    rng = np.random.default_rng(0)
    truth = pd.DataFrame(np.tile(rng.normal(size=(400, 70)), 2) + 0.1 * rng.normal(size=(400, 140)))
    masked = hide(truth, 0.05)
    assert numeric_error(gi.impute(masked, n_estimators=8, random_state=0), truth, masked) < 0.2


def test_the_pass_that_did_best_on_hidden_cells_is_taken():
    masked = hide(simulated(800))
    model = gi.ProximityImputer(random_state=0).fit(masked)
    assert model.n_iter_ == model.history_["relative_error"].idxmin()
    assert gi.ProximityImputer(8, max_iter=3, early_stopping=False).fit(masked).n_iter_ == 3


def test_rough_fix_is_the_median_and_the_mode():
    masked = hide(simulated(200))
    expected = masked.fillna(masked.median(numeric_only=True)).fillna(masked["kind"].mode()[0])
    pd.testing.assert_frame_equal(gi.rough_fix(masked), expected)


@pytest.mark.parametrize(
    "procedure",
    [
        lambda X, y: gi.rf_impute(X, y, random_state=0),
        lambda X, y: gi.rf_impute(X, y.factorize()[0] + np.linspace(0, 0.1, 150), random_state=0),
        lambda X, y: gi.rf_impute_unsupervised(X, random_state=0),
        lambda X, y: gi.rf_impute_unsupervised(X, synthetic="hypercube", random_state=0),
    ],
)
def test_published_procedures_are_far_better_than_the_rough_fix_on_iris(iris, procedure):
    truth, species = iris
    masked = hide(truth)
    rough = numeric_error(gi.rough_fix(masked), truth, masked)
    assert numeric_error(procedure(masked, species), truth, masked) < 0.6 * rough


def test_missing_labels_are_recovered_and_known_ones_kept(iris):
    truth, species = iris
    masked, labels = hide(truth, 0.1), hide(species, 0.5)
    completed = [gi.rf_impute_semisupervised(masked, labels, random_state=0)[1]]
    for imputer in IMPUTERS:
        completed.append(imputer(supervised=True, random_state=0).fit(masked, labels).transduction_)
    for found in completed:
        assert (found == species)[labels.notna()].all()
        assert (found == species)[labels.isna()].mean() > 0.85
    with pytest.raises(gi.InputError, match="rf_impute_semisupervised"):
        gi.rf_impute(masked, labels)


@pytest.mark.parametrize("imputer", IMPUTERS)
def test_y_is_ignored_unless_supervised(iris, imputer):
    masked, model = hide(iris[0]), imputer(8, random_state=0)
    pd.testing.assert_frame_equal(model.fit_transform(masked, iris[1]), model.fit_transform(masked))
