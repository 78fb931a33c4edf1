import dataclasses
import itertools

import numpy as np
import pytest
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from gpuimpute.backend import get_backend
from gpuimpute.models.binning import fit_binning
from gpuimpute.models.forest import fixed_point, make_batch
from tests.backend import reference

CPU = get_backend("cpu", 1)
N_LEVELS = np.array([0, 0, 2, 5, 40] + [0] * 14)  # more than one vector of columns
KINDS = list(itertools.product(["best", "random"], [0, 3, 50]))


def problem(n_classes, seed=0, n=400):
    rng = np.random.default_rng(seed)
    bins = rng.integers(0, np.where(N_LEVELS, N_LEVELS, 256), (n, len(N_LEVELS))).astype(np.uint8)
    signal = (bins[:, 0] / 256 + bins[:, 3] % 2 + rng.random(n)) / 3
    return bins, (signal * n_classes).astype(np.int64) if n_classes else fixed_point(CPU, signal)


def batch_for(targets, n_classes, **settings):
    usual = {"n_levels": N_LEVELS, "seeds": [7], "n_trees": 4, "max_features": 4}
    return make_batch(CPU, targets=targets, n_classes=n_classes, **usual | settings)


def predict(forest, bins, n_classes, batch=None):
    rows = np.arange(len(bins), dtype=np.int32)
    return CPU.predict(forest, bins, rows, np.array([0, len(bins)]), max(n_classes, 1), batch)


def assert_same(left, right):
    for field in dataclasses.fields(left):
        np.testing.assert_array_equal(getattr(left, field.name), getattr(right, field.name))


@pytest.mark.parametrize(("splitter", "n_classes"), KINDS)
def test_leaves_hold_the_weighted_rows_that_reach_them(splitter, n_classes):
    bins, targets = problem(n_classes)
    weights = np.random.default_rng(1).integers(0, 4, len(bins))
    batch = batch_for(targets, n_classes, weights=weights, bag=1.0, min_leaf=6, splitter=splitter)
    forest = CPU.grow(bins, batch)
    leaves = CPU.apply(forest, bins)
    outcomes = np.eye(n_classes)[targets] if n_classes else targets[:, None] / 2**35
    expected = np.zeros(outcomes.shape)
    for tree, own in enumerate(leaves):
        assert own.tolist() == [reference.leaf_of(forest, tree, row) for row in bins]
        assert np.bincount(own, weights).min() >= 6
        mates = (own[:, None] == own) * weights
        expected += mates @ outcomes / mates.sum(axis=1, keepdims=True) / len(leaves)
    np.testing.assert_allclose(predict(forest, bins, n_classes), expected, atol=1e-6)


@pytest.mark.parametrize("splitter", ["best", "random"])
@pytest.mark.parametrize(("n_columns", "max_depth"), [(1, None), (16, 5), (35, None), (300, 9)])
def test_rows_reach_their_leaves_however_many_go_together(splitter, n_columns, max_depth):
    rng = np.random.default_rng(0)
    bins = rng.integers(256, size=(4200, n_columns), dtype=np.uint8)
    settings = {"n_levels": np.arange(n_columns) % 4 // 3 * 256, "max_depth": max_depth}
    targets = fixed_point(CPU, rng.random(len(bins)))
    forest = CPU.grow(bins, batch_for(targets, 0, n_trees=16, splitter=splitter, **settings))
    leaves, checked = CPU.apply(forest, bins), [0, 1, 63, 64, 2047, 2048, 4198, 4199]
    for tree, own in enumerate(leaves):
        assert own[checked].tolist() == [reference.leaf_of(forest, tree, r) for r in bins[checked]]
    for size in (1, 17, 200):
        np.testing.assert_array_equal(CPU.apply(forest, bins[-size:]), leaves[:, -size:])
    means = forest.values[forest.offsets[:-1, None] + leaves].mean(axis=0, dtype=float)
    np.testing.assert_allclose(predict(forest, bins, 0)[:, 0], means, rtol=1e-12)


@pytest.mark.parametrize("criterion", ["squared_error", "gini", "entropy"])
def test_best_splits_part_the_rows_as_scikit_learn_does(criterion):
    n_classes = 0 if criterion == "squared_error" else 3
    bins, targets = problem(n_classes, n=2000)
    settings = {"max_features": bins.shape[1], "max_depth": 3, "criterion": criterion}
    ordered = np.zeros_like(N_LEVELS)
    batch = batch_for(targets, n_classes, n_levels=ordered, bag=1.0, n_trees=1, **settings)
    ours = CPU.apply(CPU.grow(bins, batch), bins)[0]
    peer = (DecisionTreeClassifier if n_classes else DecisionTreeRegressor)(**settings)
    theirs = peer.fit(bins, targets if n_classes else targets / 2**35).apply(bins)
    np.testing.assert_array_equal(ours, np.unique(theirs, return_inverse=True)[1])


@pytest.mark.parametrize("n_classes", [0, 2])
def test_one_split_finds_any_subset_of_levels(n_classes):
    bins, _ = problem(0)
    chosen = np.random.default_rng(0).random(40) < 0.5
    targets = chosen[bins[:, 4]].astype(np.int64) * (1 if n_classes else 2**35)
    batch = batch_for(targets, n_classes, bag=1.0, max_depth=1, max_features=len(N_LEVELS))
    answers = predict(CPU.grow(bins, batch), bins, n_classes)[:, -1]
    np.testing.assert_array_equal(answers, chosen[bins[:, 4]])


@pytest.mark.parametrize(("splitter", "n_classes"), KINDS)
def test_threads_and_the_rest_of_the_batch_change_nothing(splitter, n_classes):
    bins, targets = problem(n_classes)
    weights = np.random.default_rng(2).integers(0, 3, (3, len(bins)))
    columns = np.array([[0, 3, 4, -1], [18, 2, -1, -1], [1, 4, 5, 6]])
    common = {"splitter": splitter, "n_trees": 20, "max_features": 2}
    batch = batch_for(
        targets, n_classes, seeds=[1, 2, 3], weights=weights, columns=columns, **common
    )
    forest = CPU.grow(bins, batch)
    assert_same(forest, get_backend("cpu", 3).grow(bins, batch))
    for f in range(3):
        own = {"seeds": [f + 1], "weights": weights[f], "columns": columns[f][columns[f] >= 0]}
        alone = CPU.grow(bins, batch_for(targets, n_classes, **own, **common))
        nodes = forest.nodes[forest.offsets[20 * f] : forest.offsets[20 * f + 20]]
        np.testing.assert_array_equal(nodes, alone.nodes)
        assert set(np.delete(alone.nodes[:, 0], alone.offsets[:-1])) <= set(columns[f])


@pytest.mark.parametrize(("bag", "share_out"), [("bootstrap", np.exp(-1)), (0.3, 0.7)])
def test_out_of_bag_rows_are_those_that_no_leaf_holds(bag, share_out):
    bins, targets = problem(0)
    batch = batch_for(targets, 0, bag=bag, n_trees=30, content="members")
    forest = CPU.grow(bins, batch)
    left_out = CPU.apply(forest, bins, batch) >= 0
    entries = forest.entry_offsets[forest.offsets]
    for tree, (first, last) in enumerate(itertools.pairwise(entries)):
        assert sorted(forest.labels[first:last]) == np.flatnonzero(~left_out[tree]).tolist()
    assert left_out.mean() == pytest.approx(share_out, abs=0.02)


@pytest.mark.parametrize("n_classes", [0, 3])
def test_a_forest_without_rows_gives_no_answer(n_classes):
    bins, targets = problem(n_classes)
    forest = CPU.grow(bins, batch_for(targets, n_classes, weights=np.zeros(len(bins))))
    assert np.isnan(predict(forest, bins, n_classes)).all()


def test_bins_keep_order_and_tell_few_values_apart():
    rng = np.random.default_rng(0)
    few = rng.choice([-1.0, 0.5, np.nextafter(0.5, 1), 1e-300], 5000)
    mostly_zero = rng.exponential(size=5000) * (rng.random(5000) < 0.2)
    values = np.column_stack([few, mostly_zero, rng.integers(0, 300, 5000), np.zeros(5000)])
    values[::9] = np.nan
    binning = fit_binning(CPU, values, np.array([0, 0, 300, 0]))
    bins = binning(CPU, values)
    for column, edges in enumerate(binning.edges):
        observed = ~np.isnan(values[:, column])
        expected = np.searchsorted(edges, values[observed, column])
        np.testing.assert_array_equal(bins[observed, column], expected)
        assert set(bins[~observed, column]) == {expected.max() + 1}
    n_used = [len(set(column)) - 1 for column in bins.T]
    assert n_used[0] == 4 and n_used[1] > 200 and n_used[2:] == [255, 1]
