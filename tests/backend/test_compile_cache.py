"""Whatever is wrong with the folder of compiled loops, they are compiled again and run."""

import os
import resource
import runpy
import subprocess
import sys

import numba
import numpy as np
import pytest

from gpuimpute.backend.cpu import compiler

SOURCE = """
from gpuimpute.backend.cpu.compiler import kernel

@kernel
def double(values):
    for i in range(len(values)):
        values[i] *= 2
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run a loop as a new process would, and tell whether it came from the cache."""
    (tmp_path / "loop.py").write_text(SOURCE)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler._CompileNotice, "outlook", compiler._CompileNotice.outlook)
    compiler._say_once.cache_clear()

    def run():
        loop = runpy.run_path(str(tmp_path / "loop.py"), run_name="gpuimpute.seeds")["double"]
        loop(values := np.arange(3))
        assert values.tolist() == [0, 2, 4]
        return bool(loop.stats.cache_hits)

    return run


def flip_a_bit(data):
    return data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 1]) + data[len(data) // 2 + 1 :]


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        ("nbi", lambda data: b""),
        ("nbi", lambda data: data[:-20]),
        ("nbc", lambda data: data[: len(data) // 2]),
        ("nbc", lambda data: bytes(len(data))),
        ("nbc", flip_a_bit),
    ],
)
def test_a_damaged_cache_is_replaced(run, tmp_path, caplog, suffix, damage):
    assert (run(), run()) == (False, True)
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert (run(), run()) == (False, True)
    assert "damaged" in caplog.text


def test_a_full_disk_only_costs_a_compilation(run, caplog):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        assert (run(), run()) == (False, False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caplog.text.count("NUMBA_CACHE_DIR") == 1
    assert (run(), run()) == (False, True)


def test_no_folder_can_be_written(run, tmp_path, monkeypatch, caplog):
    # Files stand where the folders would, which stops root too.
    for name in ("cache", "__pycache__", "home"):
        (tmp_path / name).touch()
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    assert (run(), run()) == (False, False)
    assert "no folder can be written" in caplog.text


def test_code_for_the_family_of_this_cpu_is_used(run, tmp_path):
    """This is how an image's loops reach a machine that is unlike the one that built it."""
    own_cpu = compiler.KERNELS[0].targetctx.codegen().magic_tuple()
    settings = {"NUMBA_CPU_NAME": compiler._family_of(own_cpu)[1], "NUMBA_CPU_FEATURES": ""}
    settings["NUMBA_CACHE_DIR"] = numba.config.CACHE_DIR
    code = (
        "import numpy, runpy, sys\n"
        "runpy.run_path(sys.argv[1], run_name='gpuimpute.seeds')['double'](numpy.arange(3))"
    )
    words = [sys.executable, "-c", code, tmp_path / "loop.py"]
    subprocess.run(words, env=os.environ | settings, check=True)
    os.utime(tmp_path / "loop.py", (0, 0))  # Copying an image's layers changes the times of files.
    assert run()
