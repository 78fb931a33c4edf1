"""Fixtures that put a test on the GPU: emulated by default, the real one with `--gpu`."""

import os
import re
import shutil
import sys

import pytest

from gpuimpute.backend.cuda import device as cuda_device
from gpuimpute.backend.cuda.compiler import all_sources
from tests.backend.emulator import arrays, kernels, module

IN_CI = os.environ.get("CI", "").lower() == "true"
_executed = set()


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the CUDA tests on the real GPU")
    parser.addoption(
        "--no-pool",
        action="store_true",
        help="with --gpu, allocate each array alone, so that compute-sanitizer sees where it ends",
    )
    parser.addoption("--rapids", action="store_true", help="also test against the cuML package")


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: runs CUDA kernels (set by the `cuda` fixture)")
    # device="auto" means the CPU unless a test asks for `cuda`, in child processes too.
    cuda_device._driver_shows_gpu = lambda: False
    if not config.getoption("--gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        device = getattr(item, "callspec", None) and item.callspec.params.get("device")
        if "cuda" in item.fixturenames or (isinstance(device, str) and device == "cuda"):
            item.add_marker("cuda")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A GPU machine may lack the packages of other areas' tests. Name those files as skipped."""
    report = yield
    absent = re.search(r"No module named '(dask|distributed|polars|treelite)'", report.longreprtext)
    if report.failed and absent and collector.config.getoption("--gpu"):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, absent[0])
    return report


def require(available, reason):
    """Skip a test layer that this machine cannot run. CI must run them all."""
    if not available:
        (pytest.fail if IN_CI else pytest.skip)(reason)


@pytest.fixture
def cuda(request, monkeypatch):
    """The `cupy` module. In this test device="cuda" works, and device="auto" chooses it."""
    monkeypatch.setattr(cuda_device, "_driver_shows_gpu", lambda: True)
    monkeypatch.setattr(cuda_device, "_announce_compiling", lambda: None)
    # Otherwise forest="auto" would take cuML where it is installed, and differ from the CPU.
    monkeypatch.setitem(sys.modules, "cuml", None)
    if request.config.getoption("--gpu"):
        import cupy

        if request.config.getoption("--no-pool"):
            cupy.cuda.set_allocator(None)
        yield cupy
        return
    require(shutil.which("g++") and sys.platform == "linux", "the emulator needs g++ on Linux")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setitem(sys.modules, "cupy", module.cupy)
    monkeypatch.setitem(sys.modules, "cudf", None)  # It cannot run on the emulator.
    kernels.executed.clear()
    yield module.cupy
    request.node.user_properties.append(("kernels", " ".join(sorted(kernels.executed))))


@pytest.fixture
def counters(request, cuda):
    """The emulator's counts of launches, synchronisations and bytes, with a `reset()`."""
    if request.config.getoption("--gpu"):
        pytest.skip("only the emulator counts")
    arrays.counters.reset()
    return arrays.counters


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Runs a test once on each device."""
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    return request.param


def pytest_runtest_logreport(report):
    # Reports carry the names, so that this also works across xdist's processes.
    _executed.update(dict(report.user_properties).get("kernels", "").split())


def pytest_sessionfinish(session):
    """In CI, a run of the whole suite fails if some kernel never executed."""
    config, options = session.config, session.config.option
    whole = config.args_source != config.ArgsSource.ARGS or config.args in (["tests"], ["tests/"])
    narrowed = options.keyword or options.markexpr or options.collectonly or options.gpu
    if not IN_CI or not whole or narrowed or hasattr(config, "workerinput"):
        return
    if idle := {name for source in all_sources() for name in source.kernels} - _executed:
        print(f"\nFAILED: no test executed the kernels {', '.join(sorted(idle))}")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
