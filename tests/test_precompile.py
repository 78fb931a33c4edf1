"""Other processes compile the very loops that a job needs, and their failure costs only time."""

import logging
import sys

import pytest

from gpuimpute import precompile
from gpuimpute.backend import get_backend
from gpuimpute.backend.cpu import grow
from gpuimpute.cli import samples


@pytest.mark.parametrize("name", precompile.WARM_UPS)
def test_a_warm_up_calls_its_loop_with_the_types_of_a_real_job(name, monkeypatch):
    job, called = precompile.WARM_UPS[name], []

    def record(*arguments):
        called.append(tuple(map(job.kernel.typeof_pyval, arguments)))
        job.kernel(*arguments)

    home = sys.modules[job.kernel.py_func.__module__]
    for module in (home, grow):
        monkeypatch.setattr(module, job.kernel.py_func.__name__, record, raising=False)
    job.run(get_backend("cpu", n_jobs=1), 100)
    warmed = set(called)
    called.clear()
    samples.default_fill("cpu")
    assert called and set(called) <= warmed


@pytest.mark.parametrize("n_processes", [1, 2, 3, 64])
def test_every_job_goes_to_one_process(n_processes):
    shares = precompile.share_out(list(precompile.WARM_UPS), n_processes)
    assert sorted(name for share in shares for name in share) == sorted(precompile.WARM_UPS)
    assert len(shares) <= n_processes and all(shares)


@pytest.mark.parametrize(
    ("python", "told"), [("false", "helping to compile failed"), ("absent", "No other process")]
)
def test_a_process_that_fails_is_reported_and_stops_nothing(python, told, monkeypatch, caplog):
    monkeypatch.setattr(precompile, "awaits_caching", lambda kernel: True)
    monkeypatch.setattr(sys, "executable", python)
    with caplog.at_level(logging.INFO, "gpuimpute"):
        precompile.compile_ahead(get_backend("cpu", n_jobs=2), 100)
    assert told in caplog.text
