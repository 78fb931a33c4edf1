"""Pickles: those of both releases still load, and new ones name no class by its path."""

import gzip
import io
import lzma
import pickle
import subprocess
import sys
import tomllib
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest
from sklearn.base import clone

import gpuimpute as gi
from gpuimpute import aliases, tags
from tests.storage.version_1.make_pickles import KINDS, answers
from tests.storage.version_2 import make_pickles as version_2
from tests.table.tables import cells, make_frame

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
    assert filled.n_filled.sum() == ROWS.isna().to_numpy().sum()
    assert comparison.best == "rough" and "rough" in repr(comparison)
    assert estimate.to_dict() == selection.results[selection.best].to_dict() | {
        "model": estimate.to_dict()["model"]
    }


@pytest.fixture(scope="module")
def second_release():
    path = Path(__file__).parent / "version_2" / "objects.pkl.xz"
    return pickle.loads(lzma.decompress(path.read_bytes()))


@pytest.mark.filterwarnings("ignore::gpuimpute.GpuImputeWarning")
@pytest.mark.parametrize("name", version_2.imputers())
def test_the_second_releases_imputers_give_their_fills(second_release, name, tmp_path):
    pickled, expected = second_release["imputers"][name]
    imputer, rows = pickle.loads(pickled), pd.DataFrame(second_release["rows"])
    assert cells(imputer.transform(rows)) == expected
    assert cells(pickle.loads(pickle.dumps(imputer)).transform(rows)) == expected
    imputer.save(tmp_path / "model")
    assert cells(gi.load(tmp_path / "model").transform(rows)) == expected
    assert clone(imputer).get_params() == imputer.get_params()


@pytest.mark.filterwarnings("ignore::gpuimpute.GpuImputeWarning")
def test_the_second_releases_censored_model_file_gives_its_fills(second_release):
    imputer = gi.load(Path(__file__).parent / "version_2" / "censored.gpi")
    filled = imputer.transform(pd.DataFrame(second_release["rows"]))
    assert cells(filled) == second_release["imputers"]["auto censored"][1]


@pytest.mark.filterwarnings("ignore::gpuimpute.GpuImputeWarning")
def test_the_second_releases_other_objects_still_answer(second_release):
    draws, expected = second_release["draws"]
    assert cells(pickle.loads(draws).to_long()) == expected
    inspection, draft = second_release["inspection"]
    assert tomllib.loads(pickle.loads(inspection).to_toml())["y"] == tomllib.loads(draft)["y"]
    filled = pickle.loads(second_release["unfitted"]).fit_transform(version_2.table(60, 0))
    assert filled["x"].notna().all()


@pytest.mark.parametrize(("old", "new"), aliases.OLD_NAMES.items())
def test_every_old_name_leads_to_its_new_one(old, new):
    (old_module, _, old_class), (new_module, _, new_class) = old.partition(":"), new.partition(":")
    was, now = import_module(f"gpuimpute.{old_module}"), import_module(f"gpuimpute.{new_module}")
    public = [name for name in vars(now) if not name.startswith("_")]
    for before, after in (
        [(old_class, new_class)] if old_class else zip(public, public, strict=True)
    ):
        assert getattr(was, before) is getattr(now, after)
    assert not hasattr(was, "NeverExisted")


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
