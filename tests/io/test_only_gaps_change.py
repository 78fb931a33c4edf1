"""In every format, the output differs from the input in exactly the cells of the mask.

Each file is read by a library that took no part in writing the output.
"""

import datetime as dt
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

pyreadstat, polars = pytest.importorskip("pyreadstat"), pytest.importorskip("polars")
pytest.importorskip("python_calamine")

FORMATS = {
    "csv": (
        lambda frame, path: frame.to_csv(path, index=False),
        lambda path: pd.read_csv(path, dtype=str, keep_default_na=False),
    ),
    "parquet": (pd.DataFrame.to_parquet, lambda path: polars.read_parquet(path).to_pandas()),
    "xlsx": (
        lambda frame, path: frame.to_excel(path, index=False, engine="xlsxwriter"),
        lambda path: pd.read_excel(path, engine="openpyxl", dtype=object),
    ),
    "dta": (
        lambda frame, path: pyreadstat.write_dta(frame, path, version=14),
        lambda path: pd.read_stata(path, convert_dates=False),
    ),
    "sav": (
        lambda frame, path: pyreadstat.write_sav(frame, path, row_compress=len(frame) % 2 == 0),
        lambda path: pyreadstat.read_sav(path, user_missing=True)[0],
    ),
}
RULES = """
count = { missing = [-99], only_if = "flag == 1" }
size = { keep = [-1], min = 0 }
"""


def random_table(rng):
    n = int(rng.integers(40, 90))
    days = [dt.date(2024, 1, 1) + dt.timedelta(int(k)) for k in rng.integers(0, 300, n)]
    frame = pd.DataFrame(
        {
            "size": rng.lognormal(size=n).round(int(rng.integers(1, 12))),
            "count": rng.integers(0, 50, n).astype(float),
            "flag": rng.integers(0, 2, n).astype(float),
            "word": rng.choice(["a,b", "é<&>", 'q"', "=1+1"], n),
            "day": days,
        }
    )
    frame.loc[rng.choice(n, 6), "count"] = -99
    frame.loc[rng.choice(n, 3), "size"] = -1
    return frame.mask(rng.random(frame.shape) < 0.15).assign(row=np.arange(n) * 1.0)


@pytest.mark.parametrize("job", ["plain", "rules", "draws", "draws with rules"])
@pytest.mark.parametrize("suffix", FORMATS)
def test_the_output_differs_from_the_input_in_the_cells_of_the_mask(command, suffix, job):
    write, read = FORMATS[suffix]
    write(random_table(np.random.default_rng(list(map(ord, suffix + job)))), f"in.{suffix}")
    Path("rules.toml").write_text(RULES)
    flags = "--draws 2" if "draws" in job else "--method rough --memory 40KB"
    flags += " --rules rules.toml" * ("rules" in job)
    line = f"impute in.{suffix} -o out.{suffix} --mask mask.csv --seed 0 --json -q {flags}"
    summary = command(line).summary
    before, after = read(f"in.{suffix}"), read(summary["outputs"][0])
    differs = (before != after) & ~(before.isna() & after.isna())
    mask = pd.read_csv("mask.csv").astype(bool)
    assert differs.equals(mask) and mask.iloc[:, :-1].any().all()
    assert "draws" in job or mask.sum().sum() == summary["n_filled"]
    if "rules" in job:
        applies = pd.to_numeric(after.flag) == 1
        assert (pd.to_numeric(after["count"])[applies] >= 0).all()
        assert not mask["count"][~applies].any()
