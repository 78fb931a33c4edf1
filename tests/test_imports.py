"""A plain job imports only what it needs, because imports are most of a small job's time."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

PENGUINS = str(Path(__file__).parents[1] / "examples" / "penguins.csv")
LIBRARIES = [
    "sklearn",
    "scipy.special",
    "scipy.linalg",
    "scipy.stats",
    "scipy.sparse",
    "matplotlib",
    "dask",
    "polars",
    "python_calamine",
]
OUR_OWN = ["gpuimpute.evaluation", "gpuimpute.report", "gpuimpute.uncertainty"]

JOBS = """
import json, sys
from contextlib import suppress

import gpuimpute as gi
from gpuimpute.cli import main

def command(*words):
    with suppress(SystemExit):
        main(words)

def fill_in_python():
    import pandas as pd
    assert gi.impute(pd.read_csv(sys.argv[1]), n_jobs=1).notna().all(axis=None)

def record(job):
    imported[job] = list(sys.modules)

imported = {}
command("--help")
record("help")
fill_in_python()
record("gi.impute")
command("impute", sys.argv[1], "-o", "filled.csv", "--save-model", "model.gpi", "--jobs", "1")
record("impute")
command("apply", "model.gpi", sys.argv[1], "-o", "applied.csv", "--jobs", "1")
record("apply")
with open("imported.json", "w") as file:
    json.dump(imported, file)
"""


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    """The modules that a new process holds after each job."""
    folder = tmp_path_factory.mktemp("imports")
    words = [sys.executable, "-c", JOBS, PENGUINS]
    run = partial(subprocess.run, words, cwd=folder, check=True, stderr=subprocess.PIPE, text=True)
    if "Compiling" in run().stderr:  # Numba imports parts of SciPy when it compiles.
        run()
    assert (folder / "filled.csv").exists() and (folder / "applied.csv").exists()
    return json.loads((folder / "imported.json").read_text())


@pytest.mark.parametrize("job", ["gi.impute", "impute", "apply"])
def test_a_plain_job_imports_no_library_that_it_does_not_use(imported, job):
    assert set(imported[job]).intersection(LIBRARIES + OUR_OWN) == set()


def test_help_imports_no_numerical_library(imported):
    assert set(imported["help"]).intersection(["numba", "pandas", "pyarrow", *LIBRARIES]) == set()
