"""The time left follows from the pace so far, and a short run prints no bar."""

import logging

import numpy as np
import pytest

import gpuimpute as gi
from gpuimpute import progress
from gpuimpute.progress import Pace, share_done


def record(seconds, message="Working", **extra):
    return logging.makeLogRecord({"msg": message, "created": 1000.0 + seconds, **extra})


def test_the_time_left_extends_the_pace_since_the_first_report():
    pace = Pace()
    assert pace.line(record(0, **share_done("rows", 10, 100))) == "Working"
    assert pace.line(record(1, **share_done("rows", 20, 100, is_routine=True))) is None
    line = pace.line(record(30, **share_done("rows", 40, 100, is_routine=True)))
    assert line == "Working [########------------] 40%, about 60 s left"
    assert pace.line(record(31, "An aside")) == "An aside"
    assert pace.bar(now=1050.0).endswith("about 40 s left")
    assert pace.line(record(400, **share_done("rows", 50, 100))).endswith("about 8 min left")


def test_a_plain_log_skips_repeats_and_bursts_but_no_new_step():
    pace = Pace()
    pace.line(record(0, **share_done("rows", 0, 100)))
    assert pace.line(record(10, **share_done("rows", 50, 100, is_routine=True)))
    assert pace.line(record(10.1, **share_done("rows", 50, 100))) is None
    assert pace.line(record(10.2, **share_done("rows", 60, 100, is_routine=True))) is None
    assert pace.line(record(10.3, "Next", **share_done("rows", 60, 100))).startswith("Next")
    assert pace.line(record(20, "Next", **share_done("rows", 70, 100, is_routine=True)))


@pytest.mark.parametrize("next_report", [("files", 90, 100), ("rows", 5, 100)])
def test_another_task_starts_its_own_clock(next_report):
    pace = Pace()
    pace.follow(record(0, **share_done("rows", 0, 100)))
    pace.follow(record(10, **share_done("rows", 50, 100)))
    assert pace.line(record(20, **share_done(*next_report))) == "Working"


def test_a_fit_counts_up_to_the_whole(caplog, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_LONG_SECONDS", 0.0)
    table = np.random.default_rng(0).normal(size=(200, 3))
    table[::7, 0] = np.nan
    gi.impute(table, effort="fast", verbose=True, random_state=0)
    shares = [one.progress.share for one in caplog.records if hasattr(one, "progress")]
    assert shares == sorted(shares) and (shares[0], shares[-1]) == (0, 1)
    assert "s left" in capsys.readouterr().err
