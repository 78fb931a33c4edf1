"""What each plan promises about its resamples."""

import numpy as np
import pytest

from gpuimpute.evaluation.plans import METHODS, draw_plan

CLASSES = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [61, 30, 12]))
GROUPS = np.random.default_rng(1).integers(25, size=len(CLASSES))


def plan(method, classes=CLASSES, groups=None, **options):
    defaults = {"n_splits": 5, "n_repeats": 1, "stratify": "auto", "test_size": 1 / 3, "seed": 0}
    return draw_plan(method, classes >= 0, classes, groups, n_resamples=200, **defaults | options)


def whole(plan):
    return plan.resamples(0, plan.n_resamples)


@pytest.mark.parametrize("method", METHODS)
def test_any_range_gives_the_same_resamples(method):
    drawn = plan(method, n_repeats=4 if method in ("kfold", "holdout") else 1)
    starts = range(0, drawn.n_resamples, 3)
    pieces = [drawn.resamples(start, min(start + 3, drawn.n_resamples)).train for start in starts]
    train, test = whole(drawn)
    np.testing.assert_array_equal(np.concatenate(pieces), train)
    np.testing.assert_array_equal(test, (train == 0) | (method == "optimism"))
    assert len(np.unique(train, axis=0)) == len(train)


def test_folds_share_out_the_rows_and_each_class():
    test = whole(plan("kfold", n_repeats=3)).test
    assert (test.reshape(3, 5, -1).sum(axis=1) == 1).all()
    for members in (CLASSES >= 0, CLASSES == 0, CLASSES == 1, CLASSES == 2):
        assert np.ptp(test[:, members].sum(axis=1)) <= 1
    plain = whole(plan("kfold", n_repeats=3, stratify=False)).test
    assert np.ptp(plain[:, CLASSES == 0].sum(axis=1)) > 1


def test_holdouts_have_the_size_and_shares_asked_for():
    test = whole(plan("subsampling")).test
    assert (test.sum(axis=1) == 35).all()
    assert set(test[:, CLASSES == 2].sum(axis=1)) == {4, 5}
    assert (abs(test.mean(axis=0) - 35 / 103) < 0.13).all()
    assert whole(plan("holdout", test_size=7)).test.sum() == 7


def test_bootstrap_draws_n_rows():
    train, test = whole(plan("bootstrap632"))
    assert (train.sum(axis=1) == 103).all()
    assert test.mean() == pytest.approx((1 - 1 / 103) ** 103, abs=0.01)
    assert (whole(plan("bootstrap632", stratify=True)).train[:, CLASSES == 2].sum(1) == 12).all()


@pytest.mark.parametrize("method", METHODS)
def test_groups_stay_together_and_unlabelled_rows_are_never_scored(method):
    classes = np.where(np.arange(103) % 4 == 0, -1, CLASSES)
    train, test = whole(plan(method, classes))
    assert (train[:, classes < 0] == 1).all() and not test[:, classes < 0].any()
    train, test = whole(plan(method, classes, GROUPS))
    assert test.any() and not test[:, classes < 0].any()
    for group in set(GROUPS):
        assert (np.ptp(train[:, group == GROUPS], axis=1) == 0).all()
