"""The cuML adapter, on real Treelite models."""

import sys

import numpy as np
import pytest

from gpuimpute.errors import DeviceError, GpuImputeWarning, MemoryLimitError
from gpuimpute.models.cuml import cuml_available, grow_cuml, read_treelite
from tests.backend.cuda import pretend_cuml
from tests.backend.cuda.cases import binned_table, noisy_target

SETTINGS = {"n_trees": np.int64(4), "max_features": np.int32(3), "min_leaf": np.int64(2), "seed": 7}


def same_partitions(leaves, others):
    """Whether two numberings of each tree's leaves put the same rows together."""
    return all(
        len(set(zip(ours, theirs, strict=True))) == len(set(ours)) == len(set(theirs))
        for ours, theirs in zip(leaves, others, strict=True)
    )


def table_with_a_rare_zero():
    bins, _ = binned_table(300, 7)
    bins[:, 5] = bins[:, 0] > 40
    return bins


def grow(gpu, bins, target, n_classes, **settings):
    on_gpu = gpu.to_device(bins), gpu.to_device(target)
    return grow_cuml(gpu, *on_gpu, n_classes, **SETTINGS | settings)


@pytest.mark.parametrize("n_classes", [0, 2, 5])
def test_leaves_are_those_of_the_fitted_trees(gpu, cuml, n_classes):
    bins = table_with_a_rare_zero()
    forest = grow(gpu, bins, noisy_target(bins, n_classes), n_classes)
    leaves = gpu.apply(forest, gpu.to_device(bins)).get()
    _, features, fitted = cuml[0]
    assert same_partitions(leaves, fitted.apply(features).T)
    assert (leaves.max(axis=1) + 1 == np.diff(forest.offsets.get())).all()
    assert (features[:, 5] == 1 - bins[:, 5]).all()
    assert fitted.feature_importances_[5] > 0


def test_leaves_are_numbered_from_the_left(gpu, cuml):
    bins = np.arange(200, dtype=np.uint8)[:, None]
    forest = grow(gpu, bins, np.arange(200) // 7 % 3, 3)
    assert set(np.diff(gpu.apply(forest, gpu.to_device(bins)).get()).ravel()) == {0, 1}


def test_tree_that_is_only_a_root_has_one_leaf(gpu, cuml):
    bins = table_with_a_rare_zero()
    forest = grow(gpu, bins, np.zeros(300, np.int64), 0)
    assert (gpu.apply(forest, gpu.to_device(bins)).get() == 0).all()


@pytest.mark.parametrize(("max_features", "n_columns"), [(13, 22), (7, 23), (1, 49), (5, 5)])
def test_max_features_survives_rounding(gpu, cuml, max_features, n_columns):
    bins, _ = binned_table(30, n_columns)
    grow(gpu, bins, noisy_target(bins, 2), 2, max_features=max_features)
    assert cuml[0][2].max_features == max_features


def test_other_comparison_is_refused(cpu, cuml):
    import treelite.sklearn
    from sklearn.ensemble import RandomForestRegressor

    fitted = RandomForestRegressor(1, bootstrap=False).fit([[0], [1]], [0, 1])
    model = treelite.sklearn.import_model(fitted)
    model.get_tree_accessor(0).set_field("cmp", np.array([2, 0, 0], np.int8))
    with pytest.raises(DeviceError, match="native"):
        read_treelite(cpu, model, np.zeros(1, bool))


def test_out_of_memory_names_the_way_out(gpu, cuml, monkeypatch):
    def exhausted(*_):
        raise MemoryError("std::bad_alloc")

    monkeypatch.setattr(pretend_cuml, "fit_treelite", exhausted)
    with pytest.raises(MemoryLimitError, match='forest="native"'):
        grow(gpu, table_with_a_rare_zero(), np.zeros(300, np.int64), 0)


def test_broken_installation_warns(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuml", pretend_cuml)
    monkeypatch.setitem(sys.modules, "cuml.ensemble", None)
    with pytest.warns(GpuImputeWarning, match="fails to load"):
        assert not cuml_available()
    monkeypatch.setitem(sys.modules, "cuml", None)
    assert not cuml_available()
