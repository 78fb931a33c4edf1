"""Stored models: equal to the original, and safe to load whatever happened to the file."""

import copy
import json
import os
import pickle
import struct
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError

import gpuimpute as gi
from gpuimpute.storage.container import MAGIC, VERSION, read_model, write_model
from tests.backend.cuda import pretend_cuml
from tests.imputation.imputers import every_imputer, maker, quietly
from tests.storage.version_2 import make as version_2
from tests.storage.version_3 import make as version_3
from tests.table.tables import PANDAS_ONLY, PORTABLE, cells, make_frame

KINDS = {name: PORTABLE[name] for name in ("float64", "text", "Int8", "zero or one")}


def assert_same(loaded, imputer, X):
    assert type(loaded) is type(imputer)
    pd.testing.assert_frame_equal(loaded.errors_, imputer.errors_, check_exact=True)
    pd.testing.assert_frame_equal(loaded.history_, imputer.history_, check_exact=True)
    pd.testing.assert_frame_equal(loaded.transform(X), imputer.transform(X), check_exact=True)


@every_imputer
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"supervised": True, "add_indicator": True, "random_state": np.random.default_rng(0)},
        {"target": "text", "columns": pd.Index(["float64", "date"]), "max_fit_rows": 50},
    ],
)
def test_a_loaded_model_equals_the_original(make, options, tmp_path):
    makers = PORTABLE | PANDAS_ONLY
    X = make_frame(makers)
    imputer = make(**options).fit(X, X["float32"])
    imputer.save(tmp_path / "model")
    assert_same(gi.load(tmp_path / "model"), imputer, make_frame(makers, 30, seed=1))
    assert os.listdir(tmp_path) == ["model"]


@pytest.mark.parametrize("options", [{"splitter": "best"}, {"n_neighbors": None}])
@pytest.mark.parametrize("n_rows", [1, 80])
def test_other_proximity_forests_and_odd_labels(options, n_rows, tmp_path):
    X = make_frame(KINDS, n_rows, 0.2 * (n_rows > 1))
    X = X.set_axis(pd.MultiIndex.from_product([["é", "b"], [1, 2]]), axis=1)
    imputer = maker("ProximityImputer")(categorical=[("b", 2)], **options).fit(X)
    imputer.save(tmp_path / "model")
    assert_same(gi.load(tmp_path / "model"), imputer, X.reindex(range(-2, n_rows)))


@every_imputer
def test_ten_thousand_rows_at_once_equal_pieces(make, tmp_path):
    make().fit(make_frame(KINDS, 300)).save(tmp_path / "model")
    new = make_frame(KINDS, 10_000, seed=1)
    whole = gi.load(tmp_path / "model").transform(new)
    cramped = gi.load(tmp_path / "model", memory="2MB", n_jobs=1)
    cuts = [0, 1, 8, 2500, 2501, 7000, 10_000]
    pieces = [cramped.transform(new[a:b]) for a, b in pairwise(cuts)]
    pd.testing.assert_frame_equal(pd.concat(pieces), whole, check_exact=True)


@every_imputer
def test_a_model_moves_between_devices(make, cuda, tmp_path):
    X, new = make_frame(KINDS, 40), make_frame(KINDS, 10, seed=1)
    for fitted_on, applied_on in (("cuda", "cpu"), ("cpu", "cuda")):
        imputer = make(device=fitted_on).fit(X)
        imputer.save(tmp_path / "model")
        assert_same(gi.load(tmp_path / "model", device=applied_on), imputer, new)


def test_cuml_forests_apply_on_a_cpu(cuda, monkeypatch, tmp_path):
    pytest.importorskip("treelite")
    for name in ("cuml", "cuml.ensemble"):
        monkeypatch.setitem(sys.modules, name, pretend_cuml)
    imputer = maker("ProximityImputer")(forest="cuml", n_estimators=4).fit(make_frame(KINDS, 40))
    imputer.save(tmp_path / "model")
    loaded = gi.load(tmp_path / "model", device="cpu")
    assert loaded.forest_ == "cuml"
    assert_same(loaded, imputer, make_frame(KINDS, 10, seed=1))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path = tmp_path_factory.mktemp("stored") / "model"
    # With this effort no source is dropped to save time, so the file holds every kind of stage.
    maker("AutoImputer")(effort="best").fit(make_frame(KINDS, 40)).save(path)
    return path


def test_flipped_and_truncated_files_are_refused(stored, tmp_path):
    content, path = stored.read_bytes(), tmp_path / "damaged"
    rng = np.random.default_rng(0)
    for place in [*range(40), *rng.integers(len(content), size=200), len(content) - 1]:
        flipped = bytearray(content)
        flipped[place] ^= 1 << rng.integers(8)
        for damaged in (flipped, content[:place]):
            path.write_bytes(damaged)
            with pytest.raises(gi.InputError, match=r"damaged|not a gpuimpute model|Upgrade"):
                gi.load(path)


def test_each_refusal_names_its_cause(stored, tmp_path):
    content, path = stored.read_bytes(), tmp_path / "file"
    for data, message in [
        (content[:1000], "truncated to 1,000 of"),
        (content + b"\n", "damaged"),
        (pickle.dumps(gi.RoughImputer()), "not a gpuimpute model"),
        (b"a,b\n1,2\n", "not a gpuimpute model"),
        (MAGIC + struct.pack("<I", VERSION + 1) + content[16:], "Upgrade gpuimpute"),
    ]:
        path.write_bytes(data)
        with pytest.raises(gi.InputError, match=message):
            gi.load(path)
    for unreadable in (tmp_path / "absent", tmp_path):
        with pytest.raises(gi.InputError, match="Cannot read"):
            gi.load(unreadable)


def test_a_failed_save_keeps_the_earlier_file(stored, tmp_path, monkeypatch):
    path = tmp_path / "model"
    path.write_bytes(b"earlier")
    with pytest.raises(NotFittedError):
        gi.AutoImputer().save(path)

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(gi.GpuImputeError, match="No space left"):
        gi.load(stored).save(path)
    assert path.read_bytes() == b"earlier" and os.listdir(tmp_path) == ["model"]


def _point_a_link_upwards(stage):
    nodes = stage.passes[0].forest.nodes
    root = nodes[0, 2]
    nodes[root, 2] = root


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_point_a_link_upwards, "do not form trees"),
        (lambda stage: stage.passes[0].forest.nodes[1, 2:].fill(-(10**6)), "links"),
        (lambda stage: stage.passes[0].forest.nodes[1, :1].fill(4), "split columns"),
        (lambda stage: stage.passes[0].forest.nodes[1, 1:2].fill(-1), "split rules"),
        (lambda stage: stage.passes[0].index.members[:1].fill(40), "leaf members"),
        (lambda stage: stage.passes[0].index.members.fill(0), "order of leaf members"),
        (lambda stage: stage.passes[0].index.starts[1:2].fill(10**9), "leaf starts"),
        (lambda stage: stage.donors[:1, 1].fill(3), "levels of donors"),
    ],
)
def test_an_inconsistent_file_with_a_right_checksum_is_refused(stored, tmp_path, damage, message):
    imputer = gi.load(stored)
    damage(imputer.stages_[-2])
    imputer.save(tmp_path / "model")
    with pytest.raises(gi.InputError, match=message):
        gi.load(tmp_path / "model")


def _places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list):
            yield from _places(child)


def mutate_and_apply(source, path, n_trials, seed=0):
    """Change one thing in a model, write it with a right checksum, and use it if it loads."""
    rng, new = np.random.default_rng(seed), make_frame(KINDS, 20, 0.4, seed=1)
    original, refused = read_model(source), 0
    for _ in range(n_trials):
        model, arrays = copy.deepcopy(original)
        chosen = rng.choice([i for i, array in enumerate(arrays) if array.size])
        array, how = arrays[chosen], rng.integers(6)
        if how < 2:
            places = list(_places(model["fitted"] if how else model))
            node, key = places[rng.integers(len(places))]
            others = [None, -1, 0, 1, 5, 2**31, 2**70, 0.5, "x", [], {}, {"array": int(chosen)}]
            node[key] = others[rng.integers(len(others))]
        elif how == 2:
            arrays[chosen] = [array[1:], array[..., 1:], array.T, array > 0][rng.integers(4)]
        else:
            values = [-1, 0, 1, 2, 3, 7, -5, 300, 2**31 - 1, -(2**31)]
            values += [np.nan, np.inf, 1e38] * (array.dtype.kind == "f")
            value = np.array(values[rng.integers(len(values))]).astype(array.dtype)
            array.flat[rng.integers(array.size, size=rng.integers(1, 4))] = value
        write_model(path, model, arrays)
        try:
            quietly(gi.load(path, n_jobs=1).transform, new)
        except gi.GpuImputeError:
            refused += 1
    return refused


def test_no_change_to_a_model_crashes_or_hangs(stored, tmp_path):
    """In a child process, so that a crash is a failure and not the end of the test run."""
    code = (
        "import sys; from tests.storage.test_model_file import mutate_and_apply;"
        "print(mutate_and_apply(*sys.argv[1:], 300))"
    )
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    command = [sys.executable, "-c", code, stored, tmp_path / "model"]
    child = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=600)
    assert child.returncode == 0, child.stderr
    assert 100 < int(child.stdout) < 300


@pytest.mark.parametrize("method", ["rough", "proximity", "columnwise", "auto"])
def test_version_1_files_still_give_their_fills(method, request):
    """These files are never remade: a later release must read them as they are."""
    folder = request.path.parent / "version_1"
    expected = json.loads((folder / "fills.json").read_text())
    new = pd.DataFrame(expected["rows"])
    assert cells(gi.load(folder / f"{method}.gpi").transform(new)) == expected["fills"][method]


@pytest.mark.parametrize("name", version_2.OPTIONS)
def test_version_2_files_still_give_their_fills(name, request):
    folder = request.path.parent / "version_2"
    expected = json.loads((folder / "fills.json").read_text())
    filled = gi.load(folder / f"{name}.gpi").transform(pd.DataFrame(expected["rows"]))
    assert cells(filled) == expected["fills"][name]


@pytest.mark.parametrize(
    "path", sorted(Path(version_3.__file__).parent.glob("*.gpi")), ids=lambda path: path.stem
)
def test_version_3_files_still_give_their_fills(path):
    expected = json.loads(path.with_name("fills.json").read_text())
    filled = gi.load(path).transform(pd.DataFrame(expected["rows"]))
    assert cells(version_3.as_frame(filled)) == expected["fills"][path.stem]
