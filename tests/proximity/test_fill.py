import numpy as np
import pytest

from gpuimpute.backend import get_backend
from gpuimpute.models.binning import fit_binning
from gpuimpute.models.forest import make_batch
from gpuimpute.proximity.fill import LEAF_CAP, Rule, fill_from_donors, index_donors
from tests.backend import reference

N_LEVELS = np.array([0, 0, 0, 2, 6], np.int32)


def grown(backend, out_of_bag, n=330):
    """Half of the rows are routed as one, so their leaf is over the cap."""
    rng = np.random.default_rng(0)
    values = np.column_stack([rng.random((n, 3)), rng.integers(0, [2, 6], (n, 2))])
    routed = backend.to_device(np.where(np.arange(n)[:, None] % 2, values, values[0]))
    bins = fit_binning(backend, routed, N_LEVELS)(backend, routed)
    targets = backend.to_device(rng.integers(0, 2, n))
    settings = {"n_classes": 2, "seeds": [0], "n_trees": 6, "max_features": 2, "min_leaf": 4}
    batch = make_batch(backend, n_levels=N_LEVELS, targets=targets, **settings)
    forest = backend.grow(bins, batch)
    values[rng.random(values.shape) < 0.3] = np.nan
    return values, forest, backend.apply(forest, bins, batch if out_of_bag else None)


@pytest.mark.parametrize("out_of_bag", [False, True])
@pytest.mark.parametrize(
    "rule",
    [Rule(1, False), Rule(10, True), Rule(999, True), Rule(None, False), Rule(None, False, True)],
)
def test_fills_equal_the_dense_reference(device, rule, out_of_bag):
    backend = get_backend(device, 2)
    values, forest, leaves = grown(backend, out_of_bag)
    index = index_donors(backend, forest, leaves, rule)
    donors, gaps = backend.to_device(values), backend.to_device(np.isnan(values))
    fills = fill_from_donors(backend, leaves, index, donors, N_LEVELS, gaps, rule)

    cap = len(values) if rule.n_neighbors is None else LEAF_CAP
    weights = reference.dense_weights(backend.to_host(leaves), cap, rule.by_size)
    expected = reference.dense_fill(weights, values, N_LEVELS, rule.n_neighbors, rule.mean_vote)
    np.testing.assert_allclose(backend.to_host(fills), expected, rtol=1e-12)


def test_duplicate_rows_are_capped_and_neighbours_ranked():
    backend = get_backend("cpu")
    _, forest, leaves = grown(backend, False)
    index = index_donors(backend, forest, leaves, Rule(5, True))
    assert np.bincount(leaves[0]).max() > LEAF_CAP == np.diff(index.starts).max()
    weights = reference.dense_weights(leaves, LEAF_CAP, True)
    rows, found = backend.nearest(leaves, index, 4, True)
    np.testing.assert_array_equal(rows, np.argsort(-weights, axis=1, kind="stable")[:, :4])
    np.testing.assert_array_equal(found, np.take_along_axis(weights, rows, axis=1))


def test_all_donors_weighted_by_leaf_size():
    backend = get_backend("cpu", memory=1000)
    values, forest, leaves = grown(backend, False)
    rule = Rule(None, True)
    index = index_donors(backend, forest, leaves, rule)
    fills = fill_from_donors(backend, leaves, index, values, N_LEVELS, np.isnan(values), rule)
    shared = leaves[:, :, None] == leaves[:, None, :]
    weights = (shared / shared.sum(axis=2, keepdims=True)).sum(axis=0)
    expected = reference.dense_fill(weights, values, N_LEVELS, None)
    np.testing.assert_allclose(fills[:, :3], expected[:, :3], rtol=1e-12)
