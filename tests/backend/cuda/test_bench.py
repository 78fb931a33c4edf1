"""The logic of `python -m bench.gpu`, at tiny sizes and in this process."""

import json
import pkgutil
import sys

import pytest

from bench import gpu as suite
from bench.context import ROOT, Context, attempt


@pytest.fixture
def in_process(monkeypatch, counters):
    """Child processes would not have the emulator."""

    def call(self, function, timeout, **arguments):
        return attempt(pkgutil.resolve_name(function), **json.loads(json.dumps(arguments)))

    monkeypatch.setattr(Context, "call", call)


def printing(text, status=0):
    return [sys.executable, "-c", f"print('first'); print({text!r}); raise SystemExit({status})"]


def test_every_case_runs_and_is_reported(in_process, cuml, monkeypatch, tmp_path):
    commands = {"tests": printing("== 3 passed =="), "memcheck": ["no-such-sanitizer"]}
    monkeypatch.setattr(suite, "check_commands", lambda: commands)
    assert suite.main([str(tmp_path), "--quick"]) == 0
    cases = json.loads((tmp_path / "gpu.json").read_text())["result"]["cases"]
    assert {case["status"] for case in cases} == {"ok"}
    errors = {case["title"]: case.get("error") for case in cases}
    assert errors[suite.ONE_PASS_GPU] == errors[suite.ONE_PASS_CPU]
    page = (tmp_path / "benchmarks.md").read_text()
    for text in (
        "passed: 3 passed",
        "no-such-sanitizer is not installed",
        "fill_nearest",
        "synthetic rows",
    ):
        assert text in page


def test_failed_test_fails_the_run_and_late_cases_are_named(in_process, monkeypatch, tmp_path):
    monkeypatch.setattr(suite, "check_commands", lambda: {"tests": printing("1 failed", 1)})
    monkeypatch.setattr(suite, "TIME_LIMIT", 0)
    assert suite.main([str(tmp_path), "--quick"]) == 1
    result = json.loads((tmp_path / "gpu.json").read_text())["result"]
    assert result["checks"]["tests"]["output"] == "first\n1 failed\n"
    assert {case["reason"] for case in result["cases"]} == {"the time was up"}


def test_checks_name_tests_and_options_that_exist():
    command = suite.check_commands()["memcheck"]
    collect = [*command[command.index(sys.executable) :], "--collect-only"]
    assert "tests collected" in suite.check(Context(ROOT), collect)["summary"]


def test_no_gpu_is_refused(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(SystemExit, match="2"):
        suite.main([str(tmp_path)])
    assert "cannot use CUDA" in capsys.readouterr().err


def test_targets_are_reported_as_met_or_missed():
    case = {"title": "Job", "status": "ok", "seconds": 25, "device_bytes": 8e9, "error": 0.1}
    row = suite.case_row(case | {"stages": {}, "target": {"seconds": 20, "device_bytes": 12e9}})
    assert "20 s: missed; 12.00 GB: met" in row
