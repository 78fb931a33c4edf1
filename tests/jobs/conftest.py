"""A mixed table with gaps, as a frame and as a folder of Parquet files."""

import numpy as np
import pandas as pd
import pytest

from tests.cli.conftest import command  # noqa: F401


@pytest.fixture(scope="session")
def gappy():
    """Sorted by `x`, so that the first rows are no fair sample."""
    rng, n = np.random.default_rng(0), 1200
    x = np.sort(rng.normal(size=n))
    frame = pd.DataFrame(
        {
            "x": x,
            "y": 3 * x + rng.normal(scale=0.1, size=n),
            "count": pd.array((10 * x).astype(int), dtype="Int64"),
            "side": pd.array(np.where(x > 0, "high", "low"), dtype="string"),
        }
    )
    return frame.mask(rng.random(frame.shape) < 0.1)


@pytest.fixture
def folder(gappy, tmp_path):
    path = tmp_path / "parts"
    path.mkdir()
    for k in range(6):
        gappy.iloc[200 * k : 200 * (k + 1)].to_parquet(path / f"{k}.parquet", index=False)
    (path / "_SUCCESS").touch()
    return path
