"""Each Python imputer as a function of a masked frame; ``score`` runs in a child process."""

from __future__ import annotations

import time
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bench import cases
from bench.context import Context, Skipped


def ours(method: str, masked: pd.DataFrame) -> pd.DataFrame:
    import gpuimpute as gi

    levels = cases.categorical(masked)
    return gi.impute(
        masked, method=method, categorical=levels, random_state=0, n_jobs=1, device="cpu"
    )


def miceforest(masked: pd.DataFrame) -> pd.DataFrame:
    from miceforest import ImputationKernel

    # LightGBM refuses some characters in names. Without matching, fills are predictions.
    plain = masked.set_axis([f"x{i}" for i in range(masked.shape[1])], axis=1)
    kernel = ImputationKernel(plain, mean_match_candidates=0, random_state=0)
    kernel.mice(3, num_threads=1)
    return cases.from_codes(cases.to_codes(kernel.complete_data()), masked)


def scikit_learn(name: str, options: dict[str, Any], masked: pd.DataFrame) -> pd.DataFrame:
    """Numbers go in scaled. Levels go in one-hot, and the largest filled value wins."""
    from sklearn import impute
    from sklearn.experimental import enable_iterative_imputer  # noqa: F401

    blocks = []
    for _, column in masked.items():
        if column.dtype == "category":
            blocks.append(pd.get_dummies(column, dtype=float).where(column.notna(), axis=0))
        else:
            blocks.append(((column - column.mean()) / column.std()).to_frame())
    wide = getattr(impute, name)(**options).fit_transform(np.hstack(blocks))
    pieces = np.split(wide, np.cumsum([block.shape[1] for block in blocks[:-1]]), axis=1)
    columns = [
        piece.argmax(axis=1) if c.dtype == "category" else piece[:, 0] * c.std() + c.mean()
        for piece, (_, c) in zip(pieces, masked.items(), strict=True)
    ]
    return cases.from_codes(np.column_stack(columns), masked)


def rfx_fuse(masked: pd.DataFrame) -> pd.DataFrame:
    from rfx_impute import rfx_impute_topk_mean

    is_level = np.array([dtype == "category" for dtype in masked.dtypes])
    matrix = cases.to_codes(masked)
    filled, _ = rfx_impute_topk_mean(matrix, use_gpu=False, categorical_features=is_level)
    return cases.from_codes(filled, masked)


# Name: the distribution that provides it, and the call.
IMPUTERS = {
    "gpuimpute": ("gpuimpute", partial(ours, "auto")),
    "gpuimpute proximity": ("gpuimpute", partial(ours, "proximity")),
    "miceforest": ("miceforest", miceforest),
    "KNNImputer": ("scikit-learn", partial(scikit_learn, "KNNImputer", {"n_neighbors": 10})),
    "IterativeImputer": (
        "scikit-learn",
        partial(scikit_learn, "IterativeImputer", {"random_state": 0}),
    ),
    "RFX-Fuse": ("rfx-fuse-cpu", rfx_fuse),
}


def score(imputer: str, case: str, data: str, quick: bool) -> dict[str, Any]:
    distribution, fill = IMPUTERS[imputer]
    try:
        version = metadata.version(distribution)
    except metadata.PackageNotFoundError:
        raise Skipped(f"{distribution} is not installed") from None
    truth, hidden = cases.BY_NAME[case].load(Context(Path(data), quick))
    masked = truth.mask(hidden)

    # An untimed call pays for imports, and for compiling our loops.
    fill(masked.iloc[:300] if distribution == "gpuimpute" else _tiny())
    start = time.perf_counter()
    filled = fill(masked)
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "version": version, **cases.errors(filled, truth, hidden)}


def _tiny() -> pd.DataFrame:
    values = np.random.default_rng(0).random((40, 2))
    values[0, 0] = np.nan
    return pd.DataFrame(values, columns=["a", "b"])
