"""A batch equals its fits one at a time, on any device, budget, thread count or executor."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn.base import clone, is_classifier
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

import gpuimpute as gi

MODELS = {
    "forest": gi.RandomForestClassifier(4, random_state=1),
    "random": gi.RandomForestClassifier(4, splitter="random", random_state=1),
    "regressor": gi.RandomForestRegressor(3, min_samples_leaf=3, random_state=1),
    "tree": gi.DecisionTreeClassifier(random_state=1),
    "pruned": gi.DecisionTreeClassifier(criterion="entropy", prune=True, random_state=1),
    "bayes": gi.NaiveBayes(),
}
each_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


def problem(model, penguins, step=1):
    X, y = penguins
    X = X.mask(np.random.default_rng(0).random(X.shape) < 0.3)
    y = y if is_classifier(model) else y.str.len() + np.arange(len(y)) / 100
    return X[::step], y[::step]


def assert_same(one, other):
    assert (one.score, one.interval) == (other.score, other.interval)
    for name in ("scores", "predictions", "probabilities"):
        np.testing.assert_array_equal(getattr(one, name), getattr(other, name))


@each_model
def test_batch_equals_one_fit_at_a_time(model, penguins):
    X, y = problem(model, penguins)
    rng, splits = np.random.default_rng(0), []
    for test in np.array_split(rng.permutation(len(y)), 4):
        splits.append((rng.choice(np.delete(np.arange(len(y)), test), len(y)), test))
    result = gi.estimate_accuracy(model, X, y, cv=splits)
    assert result.batched
    for train, test in splits:
        # Rows of weight 0 give the single fit the batch's bin edges.
        alone = clone(model).fit(X, y, np.bincount(train, minlength=len(y)))
        np.testing.assert_array_equal(result.predictions[test], alone.predict(X.iloc[test]))
        if is_classifier(model):
            np.testing.assert_array_equal(result.probabilities[test], alone.predict_proba(X)[test])


@each_model
def test_held_out_labels_change_no_prediction(model, penguins):
    X, y = problem(model, penguins)
    test = np.arange(0, len(y), 3)
    cv = [(np.delete(np.arange(len(y)), test), test)]
    shuffled = y.to_numpy().copy()
    shuffled[test] = shuffled[test[::-1]]
    one, other = (gi.estimate_accuracy(model, X, labels, cv=cv) for labels in (y, shuffled))
    np.testing.assert_array_equal(one.predictions[test], other.predictions[test])


@each_model
def test_budget_threads_and_workers_change_nothing(model, penguins):
    X, y = problem(model, penguins)
    model = clone(model).set_params(random_state=None)
    options = {"method": "bootstrap632+", "n_resamples": 35, "random_state": 0}
    expected = gi.estimate_accuracy(model, X, y, **options)
    assert_same(expected, gi.estimate_accuracy(model, X, y, memory="1MB", n_jobs=1, **options))
    with ThreadPoolExecutor(3) as pool:
        assert_same(expected, gi.estimate_accuracy(model, X, y, executor=pool, **options))


def test_workers_of_a_dask_cluster_change_nothing(iris):
    from distributed import Client

    cluster = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
    with Client(dashboard_address=None, **cluster) as client:
        for model in (gi.RandomForestClassifier(5), ExtraTreesClassifier(2)):
            expected = gi.estimate_accuracy(model, *iris, scoring="log_loss")
            options = {"scoring": "log_loss", "random_state": expected.seed}
            spread = gi.estimate_accuracy(model, *iris, executor=client.get_executor(), **options)
            assert_same(expected, spread)


def test_running_out_of_memory_halves_the_chunk(iris, monkeypatch):
    expected = gi.estimate_accuracy(gi.NaiveBayes(), *iris, random_state=0)
    original = gi.NaiveBayes._fit_predict

    def cramped(self, data, weights, *rest):
        if len(weights) > 3:
            raise MemoryError
        return original(self, data, weights, *rest)

    monkeypatch.setattr(gi.NaiveBayes, "_fit_predict", cramped)
    assert_same(expected, gi.estimate_accuracy(gi.NaiveBayes(), *iris, random_state=0))


@each_model
def test_cuda_equals_the_cpu(model, penguins, cuda):
    X, y = problem(model, penguins, step=3)
    options = {"method": "bootstrap632+", "n_resamples": 3, "random_state": 0}
    on_gpu = gi.estimate_accuracy(model, X, y, device="cuda", **options)
    assert on_gpu.device == "cuda"
    assert_same(on_gpu, gi.estimate_accuracy(model, X, y, device="cpu", **options))

    weights = np.linspace(0.5, 2, len(y))
    fitted = [clone(model).set_params(device=one).fit(X, y, weights) for one in ("cuda", "cpu")]
    answer = "predict_proba" if is_classifier(model) else "predict"
    expected = getattr(fitted[1], answer)(X)
    for device in ("cuda", "cpu"):
        found = getattr(fitted[0].set_params(device=device), answer)(X)
        np.testing.assert_array_equal(found, expected)


def test_cuda_naive_bayes_with_several_runs_in_a_class(cuda):
    rng = np.random.default_rng(0)
    X, y = np.column_stack([rng.normal(size=1500), rng.random(1500) < 0.3]), rng.random(1500) < 0.2
    options = {"n_splits": 2, "random_state": 0}
    results = [
        gi.estimate_accuracy(gi.NaiveBayes(), X, y, device=one, **options)
        for one in ("cuda", "cpu")
    ]
    assert_same(*results)


@pytest.mark.parametrize("name", ["forest", "pruned", "bayes"])
def test_launches_do_not_grow_with_resamples(name, penguins, cuda, counters):
    X, y = problem(MODELS[name], penguins, step=4)
    rows, counts = np.arange(len(y)), []
    for n_resamples in (2, 12):
        counters.reset()
        gi.estimate_accuracy(MODELS[name], X, y, cv=[(rows[::2], rows[1::2])] * n_resamples)
        counts.append((counters.launches, counters.operations, counters.syncs))
    assert counts[0] == counts[1]
    assert counts[0][0] > 0


def test_device_data_stays_there_for_estimators_that_take_it(iris, cuda):
    seen = []

    class OnDevice(gi.NaiveBayes):
        def fit(self, X, y):
            seen.append(type(X))
            return super().fit(X, y)

    X, y = iris[0], np.repeat([0, 1, 2], 50)
    options = {"n_splits": 3, "random_state": 0}
    for model in (OnDevice(), gi.NaiveBayes(), make_pipeline(DecisionTreeClassifier())):
        found = gi.estimate_accuracy(model, cuda.asarray(X), cuda.asarray(y), **options)
        assert_same(found, gi.estimate_accuracy(model, X, y, **options))
    assert seen[:3] == [cuda.ndarray] * 3
