"""Pickles: those of release 0.1.0 still load, and new ones name no class by its path."""

import gzip
import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from sklearn.base import clone

import gpuimpute as gi
from gpuimpute import tags
from tests.storage.version_1.make_pickles import KINDS, answers
from tests.table.tables import make_frame

ROWS = make_frame(KINDS, 20, 0.35, seed=1)


@pytest.fixture
def released():
    path = Path(__file__).parent / "version_1" / "estimators.pkl.gz"
    return pickle.loads(gzip.decompress(path.read_bytes()))


def test_released_estimators_give_their_answers(released):
    assert len(released["fitted"]) == 7
    for estimator, expected in released["fitted"]:
        assert answers(estimator, ROWS) == expected
        assert answers(pickle.loads(pickle.dumps(estimator)), ROWS) == expected
        assert type(clone(estimator)) is type(estimator)


def test_released_imputers_can_be_saved_and_fitted(released, tmp_path):
    for imputer, expected in released["fitted"][:3]:
        imputer.save(tmp_path / "model")
        assert answers(gi.load(tmp_path / "model"), ROWS) == expected
    assert released["unfitted"].fit_transform(ROWS).notna().all(axis=None)


def test_released_results_still_answer(released):
    pooled, filled, comparison, estimate, selection = released["results"]
    assert pooled.to_frame()["estimate"].tolist() == [2.0]
    assert filled.n_filled.sum() == ROWS.isna().sum(axis=None)
    assert comparison.best == "rough" and "rough" in repr(comparison)
    assert estimate.to_dict() == selection.results[selection.best].to_dict() | {
        "model": estimate.to_dict()["model"]
    }


def test_new_pickles_name_only_the_tags(released):
    named = set()

    class Watcher(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    released["fitted"][-1][0].fit(ROWS, [0, 1] * 10)  # the old one holds a class of its own
    Watcher(io.BytesIO(pickle.dumps(released))).load()
    assert {name for name in named if name.startswith("gpuimpute")} == {"gpuimpute.tags.rebuild"}


def test_a_new_process_loads_a_new_pickle(released):
    code = "import pickle, sys; print(type(pickle.load(sys.stdin.buffer)[0]).__name__)"
    pipeline = pickle.dumps(released["fitted"][3][0])
    done = subprocess.run([sys.executable, "-c", code], input=pipeline, capture_output=True)
    assert done.stdout.strip() == b"AutoImputer", done.stderr


@pytest.mark.parametrize(("tag", "version"), [("rough fix", 99), ("from the future", 1)])
def test_what_a_later_release_stored_is_refused(tag, version):
    with pytest.raises(gi.InputError, match="upgrade gpuimpute"):
        tags.rebuild(tag, version, {})
