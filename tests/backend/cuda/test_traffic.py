"""The kernels ask no more of a GPU than the published counts say."""

import json

import pytest

from bench import kernels
from bench.context import ROOT


@pytest.mark.parametrize("case", kernels.CASES)
def test_counts_do_not_grow(cuda, counters, case):
    saved = json.loads((ROOT / "bench/results/kernels.json").read_text())["result"]["cases"][case]
    found = kernels.count(case)
    assert found["launches"] <= saved["launches"] and found["syncs"] <= saved["syncs"]
    # The order of a node's samples is random, and sets which sectors they share.
    for measure in ("bytes", "sector_bytes"):
        assert kernels.traffic(found, measure) <= 1.05 * kernels.traffic(saved, measure)
