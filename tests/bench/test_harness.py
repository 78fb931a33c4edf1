import json
import sys

import numpy as np
import pandas as pd
import pytest

from bench import SUITES, cases, forest, page, paper, reference
from bench.__main__ import RESULTS, main
from bench.context import ROOT, Context, attempt

CONTEXT = Context(ROOT / "examples")


def test_peak_memory_is_the_childs_own():
    ballast = np.ones(25_000_000)
    small = CONTEXT.command([sys.executable, "-S", "-c", "pass"])
    large = CONTEXT.command([sys.executable, "-S", "-c", "b'x' * 100_000_000"])
    assert small["peak_bytes"] < 100e6 < large["peak_bytes"] < ballast.nbytes


def test_a_child_gets_its_thread_limit():
    outcome = CONTEXT.command(["sh", "-c", "echo $OMP_NUM_THREADS $NUMBA_NUM_THREADS"], threads=1)
    assert outcome["stdout"] == "1 1\n"


def test_slow_absent_and_broken_programs_become_outcomes():
    assert CONTEXT.command(["sleep", "60"], timeout=0.1)["status"] == "timeout"
    absent = Context(ROOT, rscript="/no/such/Rscript").r("fill.R", needs="impute")
    assert absent == {"status": "skipped", "reason": "Rscript is not installed"}
    broken = CONTEXT.command(["sh", "-c", "echo cannot read /home/someone/x.csv >&2; exit 3"])
    assert broken == {"status": "failed", "reason": "exit status 3: cannot read x.csv"}
    assert attempt(CONTEXT.table, "letter")["status"] == "skipped"


def test_errors_equal_a_count_by_hand():
    truth = pd.DataFrame({"x": [0.0, 0, 4, 4], "c": pd.Categorical(list("abab"))})
    hidden = np.array([[1, 0], [0, 1], [1, 1], [0, 0]], dtype=bool)
    filled = cases.from_codes(np.array([[2, 0], [9, 1], [4, 1], [9, 0]]), truth.mask(hidden))
    assert cases.errors(filled, truth, hidden) == {"numeric": 0.5, "categorical": 0.5}
    with pytest.raises(ValueError, match="observed cells of 'x'"):
        cases.errors(filled.assign(x=1.0), truth, hidden)


def test_every_case_has_a_reference_error():
    assert set(reference.load()) == set(cases.BY_NAME)


@pytest.mark.parametrize(
    ("loss", "verdict"),
    [(0.9, "holds"), (1.05, "holds within one standard error"), (1.2, "**fails** at 20%")],
)
def test_a_claim_is_judged_from_the_data(loss, verdict):
    point = {"rate": 0.2, "loss": {"we": loss, "they": 1.0}, "stderr": {"we": {"they": 0.1}}}
    assert paper.best_everywhere([point], "we", ("they",)).split(" (")[0] == verdict
    assert paper.best_everywhere([point], "we", ("absent",)) == "not measured"


def test_results_are_saved_redrawn_and_survive_a_failed_run(tmp_path, monkeypatch):
    arguments = ["forest", "--out", str(tmp_path)]
    monkeypatch.setattr(forest, "run", lambda c: {"letter": attempt(c.table, "absent")})
    assert main(arguments) == 0
    saved, text = (tmp_path / "forest.json").read_text(), (tmp_path / "benchmarks.md").read_text()
    assert "skipped: no table absent" in text
    assert json.loads(saved)["versions"]["numpy"] == np.__version__

    monkeypatch.setattr(forest, "run", lambda context: 1 / 0)
    assert main(arguments) == 1
    assert (tmp_path / "forest.json").read_text() == saved
    assert main(["render", *arguments]) == 0
    assert (tmp_path / "benchmarks.md").read_text() == text


def test_the_published_page_is_what_the_saved_results_give(tmp_path):
    published = (ROOT / "docs" / "benchmarks.md").read_text(encoding="utf-8")
    assert all(f"<!-- begin {name} -->" in published for name in SUITES)
    (tmp_path / "benchmarks.md").write_text(published, encoding="utf-8")
    for path in RESULTS.glob("*.json"):
        assert not json.loads(path.read_text())["quick"]
        page.update(path, tmp_path)
    assert (tmp_path / "benchmarks.md").read_text(encoding="utf-8") == published
