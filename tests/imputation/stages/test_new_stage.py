"""A stage from outside the package, whole in this file, is blended, reported, saved and loaded."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

import gpuimpute as gi
from gpuimpute.backend.types import Array
from gpuimpute.imputation.stages.base import Learner, Stage
from gpuimpute.imputation.state import ROUGH, Source
from gpuimpute.storage import checks
from gpuimpute.tags import stored

PARITY = Source("parity", usual_weight=0.1)


@stored("test parity")
@dataclass(frozen=True)
class Parity(Stage):
    """Each column's mean among the rows whose first column is even, and among the others."""

    needs, provides = (ROUGH,), (PARITY,)

    means: Array

    def run(self, state):
        state.offer(PARITY, self.means[is_odd(state)])

    def check(self, layout, sources):
        checks.check_finite(self.means, (2, len(layout.n_levels)), "parity means")


def is_odd(state):
    return (state.filled[:, 0] * 4096).astype(np.int64) % 2


class ParityLearner(Learner):
    def fit(self, training, choices):
        state = training.state
        stage = Parity(np.array([np.nanmean(state.values[is_odd(state) == k], 0) for k in (0, 1)]))
        stage.run(state)
        return [stage]


@stored("test parity imputer", version=2)
class ParityImputer(gi.ColumnwiseImputer):
    def further_sources(self, training):
        return [ParityLearner()]


def test_a_new_stage_needs_no_other_change(tmp_path):
    rng = np.random.default_rng(0)
    truth = pd.DataFrame({"number": rng.permutation(4000)})
    truth["y"] = 5 * (truth["number"] % 2) + rng.normal(0, 0.1, 4000)
    table = truth.assign(y=truth["y"].mask(rng.random(4000) < 0.2))
    imputer = ParityImputer(8, random_state=0)
    filled = imputer.fit_transform(table)
    assert (filled["y"] - truth["y"]).abs().max() < 1
    assert imputer.errors_.loc["y", "method"] == "parity"
    assert imputer.errors_.loc["y", "error"] < imputer.errors_.loc["y", "baseline_error"] / 2

    imputer.save(tmp_path / "model")
    pd.testing.assert_frame_equal(gi.load(tmp_path / "model").transform(table), filled)
    next(stage for stage in imputer.stages_ if isinstance(stage, Parity)).means[0] = np.nan
    imputer.save(tmp_path / "model")
    with pytest.raises(gi.InputError, match="parity means"):
        gi.load(tmp_path / "model")
