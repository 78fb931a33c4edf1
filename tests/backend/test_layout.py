"""The two backends mirror each other."""

import importlib
import inspect
from pathlib import Path

import gpuimpute.backend
from gpuimpute.backend import Backend

ROOT = Path(gpuimpute.backend.__file__).parent
OF_THE_DEVICE = {"xp", "to_device", "to_host", "take_cells", "synchronize", "free_memory"}


def jobs(folder):
    return {path.stem for path in (ROOT / folder).iterdir() if path.is_file()}


def test_the_folders_have_the_same_files():
    assert jobs("cpu") ^ jobs("cuda") == {"device", "moments"}


def test_a_primitive_is_in_the_same_file_with_the_same_arguments():
    found = set()
    for job in (
        "bayes",
        "boost",
        "draws",
        "floats",
        "grow",
        "mixture",
        "neighbours",
        "prune",
        "route",
        "sums",
        "tables",
    ):
        cpu, cuda = (
            vars(importlib.import_module(f"gpuimpute.backend.{folder}.{job}"))
            for folder in ("cpu", "cuda")
        )
        for name in Backend.__abstractmethods__ & cpu.keys() & cuda.keys():
            declared = list(inspect.signature(getattr(Backend, name)).parameters)[1:]
            for function in (cpu[name], cuda[name]):
                taken = list(inspect.signature(function).parameters)[1:]
                assert taken in (declared, [*declared, "budget"]), function
            found.add(name)
    assert Backend.__abstractmethods__ - found == OF_THE_DEVICE
