"""Pruning against a recursive reference that uses the library's powers and quantiles."""

import numpy as np
import pytest
from scipy.stats import norm

import gpuimpute as gi
from gpuimpute.backend.types import LEFT, RIGHT


def pessimistic_errors(counts, confidence):
    n, wrong, z = counts.sum(), counts.sum() - counts.max(), norm.isf(confidence)
    if wrong == 0:
        return n * (1 - confidence ** (1 / n))
    f = (wrong + 0.5) / n
    return (
        n * (f + z**2 / (2 * n) + z * np.sqrt(f / n - f**2 / n + (z / n / 2) ** 2)) / (1 + z**2 / n)
    )


def reference(nodes, link, leaves, y, confidence):
    """The rows in each leaf of the pruned subtree, and its estimated errors."""
    if link < 0:
        rows = np.flatnonzero(leaves == ~link)
        return [rows], pessimistic_errors(np.bincount(y[rows]), confidence)
    (left, a), (right, b) = (
        reference(nodes, nodes[link, side], leaves, y, confidence) for side in (LEFT, RIGHT)
    )
    rows = np.concatenate(left + right)
    merged = pessimistic_errors(np.bincount(y[rows]), confidence)
    return ([rows], merged) if merged <= a + b + 0.1 else (left + right, a + b)


def noisy(n=600):
    rng = np.random.default_rng(0)
    X = rng.integers(6, size=(n, 4))
    clean = (X[:, 0] > 2).astype(int) + (X[:, 1] > 3)
    return X, np.where(rng.random(n) < 0.2, rng.integers(3, size=n), clean), clean


@pytest.mark.parametrize("confidence", [0.001, 0.25, 0.5])
def test_pruned_tree_equals_the_reference(confidence):
    X, y, _ = noisy()
    full = gi.DecisionTreeClassifier(random_state=0).fit(X, y)
    pruned = gi.DecisionTreeClassifier(prune=True, confidence=confidence, random_state=0).fit(X, y)
    nodes = full.trees_.nodes
    groups, _ = reference(nodes, nodes[0, RIGHT], full.apply(X), y, confidence)
    assert pruned.get_n_leaves() == len(groups) < full.get_n_leaves()
    found = pruned.predict_proba(X)
    for rows in groups:
        shares = np.bincount(y[rows], minlength=3) / len(rows)
        np.testing.assert_allclose(found[rows] - shares, 0, atol=1e-6)


def test_pruning_removes_noise_whatever_the_scale_of_the_weights():
    X, y, clean = noisy()
    model = gi.DecisionTreeClassifier(random_state=0)
    assert model.fit(X, y).score(X, clean) < 0.92
    assert model.set_params(prune=True).fit(X, y).score(X, clean) > 0.97
    expected = model.predict(X)
    np.testing.assert_array_equal(model.fit(X, y, np.full(len(y), 0.01)).predict(X), expected)


def test_a_tree_can_be_pruned_to_its_root():
    X, y = np.arange(20)[:, None], np.arange(20) % 10 == 5
    model = gi.DecisionTreeClassifier(prune=True).fit(X, y)
    assert model.get_n_leaves() == 1
    np.testing.assert_allclose(model.predict_proba(X[:1]), [[0.9, 0.1]], rtol=1e-6)
