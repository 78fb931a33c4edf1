"""What is installed, and whether the GPU's answers agree with the CPU's on a small table."""

from __future__ import annotations

import platform
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any, Literal

import numpy as np
import pandas as pd

import gpuimpute as gi
from gpuimpute.backend import get_backend, gpu_present
from gpuimpute.errors import DeviceError

_REQUIRED = ("numpy", "numba", "pandas", "pyarrow", "scipy", "scikit-learn")
_OPTIONAL = ("cupy", "cuml", "cudf", "treelite", "polars", "dask", "dask-cuda", "matplotlib")
_CUDA_SUFFIX = re.compile(r"-cu(da)?\d+x?$")

_N_ROWS, _N_TREES = 160, 8
_NUMBERS = ["a", "b", "c"]


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "failed", "skipped"]
    detail: str


class _Disagreement(Exception):
    pass


def installed_versions() -> dict[str, str | None]:
    """Return the version of each package that matters here, or None if it is absent."""
    found: dict[str, set[str]] = {}
    for package in metadata.distributions():
        name = (package.name or "").lower().replace("_", "-")
        plain = _CUDA_SUFFIX.sub("", name)
        # Two builds of CuPy side by side are a common cause of failure, so both are listed.
        found.setdefault(plain, set()).add(package.version + (f" ({name})" * (name != plain)))
    listed = {
        name: ", ".join(sorted(found.get(name, ()))) or None for name in _REQUIRED + _OPTIONAL
    }
    return {"gpuimpute": gi.__version__, "python": platform.python_version(), **listed}


def diagnose(device: str = "auto") -> Iterator[Finding]:
    """Yield the outcome of each check. With "auto", having no GPU is not a failure."""
    if device not in ("auto", "cpu"):
        try:
            get_backend(device)  # A misspelt device is refused before any work.
        except DeviceError as error:
            yield Finding("GPU", "failed", str(error))
            return
    yield _run("CPU", _check_cpu, "cpu")
    if device == "cpu" or (device == "auto" and not gpu_present()):
        yield Finding("GPU", "skipped", "not asked for" if device == "cpu" else "none is visible")
        return
    device = "cuda" if device == "auto" else device
    opened = _run("GPU", _describe_gpu, device)
    yield opened
    if opened.status == "failed":
        return
    for name, check, package in _GPU_CHECKS:
        if package is None or find_spec(package):
            yield _run(name, check, device)
        else:
            yield Finding(name, "skipped", "not installed")


def _run(name: str, check: Callable[[str], str], device: str) -> Finding:
    try:
        with warnings.catch_warnings():
            # Advice about so small a table would only distract.
            warnings.simplefilter("ignore", gi.GpuImputeWarning)
            return Finding(name, "ok", check(device))
    except (_Disagreement, DeviceError) as error:
        return Finding(name, "failed", str(error))
    except Exception as error:  # Whatever a broken installation raises is the finding.
        return Finding(name, "failed", f"{type(error).__name__}: {error}")


def _table() -> tuple[pd.DataFrame, pd.DataFrame, np.ndarray]:
    """Return a mixed table with gaps, the same table whole, and a class for each row."""
    rng = np.random.default_rng(0)
    factor = rng.normal(size=_N_ROWS)
    whole = pd.DataFrame(factor[:, None] + rng.normal(0, 0.2, (_N_ROWS, 3)), columns=_NUMBERS)
    whole["kind"] = pd.cut(factor, 4, labels=["w", "x", "y", "z"], ordered=False)
    return whole.mask(rng.random(whole.shape) < 0.15), whole, (factor > 0).astype(int)


def _proximity_fill(table: Any, device: str, forest: str = "native") -> Any:
    options: dict[str, Any] = {"n_estimators": _N_TREES, "max_iter": 2, "random_state": 0}
    return gi.ProximityImputer(forest=forest, device=device, **options).fit_transform(table)


def _beats_median(filled: pd.DataFrame) -> str:
    gappy, whole, _ = _table()
    numbers = gappy[_NUMBERS]
    errors = [
        np.square((guess - whole[_NUMBERS]).to_numpy()).sum()
        for guess in (filled[_NUMBERS], numbers.fillna(numbers.median()))
    ]
    share = errors[0] / errors[1]
    if not share < 0.5:
        raise _Disagreement(f"the fill's error is {share:.0%} of the median's")
    return f"fills with {share:.0%} of the median's error"


def _agrees(answer: Callable[[str], Any], device: str, tolerance: float = 0.0) -> str:
    found, expected = pd.DataFrame(answer(device)), pd.DataFrame(answer("cpu"))
    closeness = {"rtol": 0, "atol": tolerance} if tolerance else {"check_exact": True}
    try:
        pd.testing.assert_frame_equal(found, expected, **closeness)
    except AssertionError as error:
        raise _Disagreement(f"differs from the CPU: {str(error).splitlines()[0]}") from None
    return f"within {tolerance:g} of the CPU" if tolerance else "equal to the CPU"


def _check_cpu(device: str) -> str:
    return (
        f"{get_backend(device).description}; {_beats_median(_proximity_fill(_table()[0], device))}"
    )


def _describe_gpu(device: str) -> str:
    backend = get_backend(device)
    cuda = backend.xp.cuda
    driver = cuda.runtime.driverGetVersion()
    free, total = cuda.Device().mem_info
    return (
        f"{backend.description}; driver for CUDA {driver // 1000}.{driver % 1000 // 10}; "
        f"{free / 1e9:.1f} of {total / 1e9:.1f} GB free"
    )


def _check_forest(device: str) -> str:
    gappy, _, labels = _table()

    def shares(on: str) -> Any:
        forest = gi.RandomForestClassifier(_N_TREES, device=on, random_state=0)
        return forest.fit(gappy, labels).predict_proba(gappy)

    return _agrees(shares, device)


def _check_proximity(device: str) -> str:
    return _agrees(lambda on: _proximity_fill(_table()[0], on), device)


def _check_columnwise(device: str) -> str:
    def fill(on: str) -> Any:
        imputer = gi.ColumnwiseImputer(n_estimators=_N_TREES, max_iter=1, device=on, random_state=0)
        return imputer.fit_transform(_table()[0])

    return _agrees(fill, device)


def _check_resampling(device: str) -> str:
    gappy, _, labels = _table()

    def scores(on: str) -> Any:
        models = gi.NaiveBayes(), gi.DecisionTreeClassifier()
        options: dict[str, Any] = {"n_splits": 4, "device": on, "random_state": 0}
        return [gi.estimate_accuracy(model, gappy, labels, **options).scores for model in models]

    return _agrees(scores, device)


def _check_cupy(device: str) -> str:
    def fill(on: str) -> Any:
        backend = get_backend(on)
        filled = _proximity_fill(backend.to_device(_table()[0][_NUMBERS].to_numpy()), on)
        if not isinstance(filled, backend.xp.ndarray):
            raise _Disagreement(f"an array came back as {type(filled).__name__}")
        return backend.to_host(filled)

    return _agrees(fill, device)


def _check_cuml(device: str) -> str:
    # cuML draws its own random numbers, so only the quality can match.
    return _beats_median(_proximity_fill(_table()[0], device, forest="cuml"))


def _check_cudf(device: str) -> str:
    def fill(on: str) -> Any:
        gappy = _table()[0]
        if on == "cpu":
            filled = _proximity_fill(gappy, on)
        else:
            filled = _proximity_fill(import_module("cudf").from_pandas(gappy), on).to_pandas()
        return filled.astype({"kind": str}).reset_index(drop=True)

    return _agrees(fill, device)


_GPU_CHECKS = (
    ("Forest", _check_forest, None),
    ("Proximity fill", _check_proximity, None),
    ("Column-wise fill", _check_columnwise, None),
    ("Resampling", _check_resampling, None),
    ("CuPy arrays", _check_cupy, None),
    ("cuML", _check_cuml, "cuml"),
    ("cuDF", _check_cudf, "cudf"),
)
