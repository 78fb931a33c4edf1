"""The results of `estimate_accuracy` and `select_model`, and how they show themselves."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gpuimpute.display import html_summary
from gpuimpute.tags import Fields, stored

SIGNIFICANCE = 0.05
# What a selection shows of its ranking, so as to fit on a screen.
_SHOWN, _MOST_ROWS = ["rank", "score", "low", "high", "difference", "p_value"], 20


@stored("accuracy estimate", version=2)
@dataclass(frozen=True, repr=False, eq=False)
class AccuracyEstimate:
    """How well a learning procedure is expected to do on new rows.

    Attributes
    ----------
    score : float
        The estimate.
    interval : (float, float)
        The 95% interval. It rests on the rows, so repeating the splits does not shrink it.
    interval_method : str
        How the interval was made.
    scores : ndarray of shape (n_resamples,)
        The score on each resample's held-out rows; NaN where those rows do not define it.
        For the optimism bootstrap, it is `resubstitution` less that resample's optimism.
    scoring, method : str
        The names of the score and of the resampling method.
    greater_is_better : bool
        Whether a higher score means a better model.
    plan : str
        The resamples in words, such as "10 x stratified 10-fold cross-validation".
    model : str
        The model's name.
    predictions : ndarray of shape (n,)
        Each row's out-of-fold prediction: the vote, or the mean, over the resamples that held it
        out. None or NaN for a row that none did.
    probabilities : ndarray of shape (n, n_classes), or None
        Mean out-of-fold probabilities, in the order of `classes`.
    classes : ndarray of shape (n_classes,), or None
        The sorted class labels. None for a numeric target.
    resubstitution : float or None
        For the bootstrap, the score of the model fitted and scored on all rows.
    optimism : float or None
        For the optimism bootstrap, what was subtracted from `resubstitution`.
    truth : ndarray of shape (n,)
        The labels, as positions in `classes` (-1 for none) or as numbers.
    sample_weight : ndarray of shape (n,), or None
        The weights of the rows, if any were given.
    n_rows, n_unlabelled : int
        The rows with a label, and those without.
    batched : bool
        Whether the resamples were fitted together or one after another.
    device : str or None
        Where this package's estimators ran; None if there were none, or an executor ran them.
    seed : int
        As `random_state`, it repeats the run.
    """

    score: float
    interval: tuple[float, float]
    interval_method: str
    scores: np.ndarray
    scoring: str
    method: str
    greater_is_better: bool
    plan: str
    model: str
    predictions: np.ndarray
    probabilities: np.ndarray | None
    classes: np.ndarray | None
    resubstitution: float | None
    n_rows: int
    n_unlabelled: int
    batched: bool
    device: str | None
    seed: int
    optimism: float | None = None
    truth: np.ndarray | None = None
    sample_weight: np.ndarray | None = None

    @staticmethod
    def upgrade(version: int, fields: Fields) -> Fields:
        """Version 1 lacked the last three fields, which the defaults say."""
        return fields

    def to_dict(self) -> dict[str, Any]:
        """Everything but the per-row arrays, ready for `json.dumps`."""
        return {
            "model": self.model,
            "scoring": self.scoring,
            "score": _number(self.score),
            "interval": [_number(end) for end in self.interval],
            "interval_method": self.interval_method,
            "method": self.method,
            "plan": self.plan,
            "scores": [_number(score) for score in self.scores],
            "resubstitution": _number(self.resubstitution),
            "optimism": _number(self.optimism),
            "weighted": self.sample_weight is not None,
            "n_rows": self.n_rows,
            "n_unlabelled": self.n_unlabelled,
            "batched": self.batched,
            "device": self.device,
            "seed": self.seed,
        }

    def _title(self) -> str:
        return f"{self.model}: {self.scoring} {format_score(self.score)}"

    def _details(self) -> dict[str, str]:
        low, high = (format_score(end) for end in self.interval)
        details = {
            "95% interval": f"{low} to {high} ({self.interval_method})",
            "method": f"{self.plan} on {self.n_rows:,} rows",
        }
        defined = self.scores[~np.isnan(self.scores)]
        if len(defined) > 1:
            details[f"{len(self.scores):,} resamples"] = (
                f"{format_score(defined.min())} to {format_score(defined.max())}, "
                f"standard deviation {format_score(defined.std(ddof=1))}"
            )
        if self.resubstitution is not None:
            details["resubstitution"] = format_score(self.resubstitution)
        if self.optimism is not None:
            details["optimism"] = format_score(self.optimism)
        if self.n_unlabelled:
            details["not scored"] = f"{self.n_unlabelled:,} rows with no label"
        return details

    def __repr__(self) -> str:
        lines = [f"  {name:<15} {text}" for name, text in self._details().items()]
        return "\n".join([self._title(), *lines])

    def _repr_html_(self) -> str:
        notes = [f"{name}: {text}" for name, text in self._details().items()]
        return html_summary(self._title(), notes=notes)


@stored("model selection")
@dataclass(frozen=True, repr=False, eq=False)
class ModelSelection:
    """Candidates scored on the same resamples.

    Attributes
    ----------
    results : dict of name to AccuracyEstimate
        Best first.
    ranking : DataFrame
        A row a candidate, best first: `rank`, `score`, `low`, `high`, and against the best,
        `difference` (this score minus the best's), `difference_low`, `difference_high` and
        `p_value`. The last three are NaN where there is no test.
    differences : DataFrame of shape (n_resamples, n_candidates)
        Each resample's score minus the best candidate's on the same resample.
    test : str or None
        The name of the test, or None if none applies to this plan.
    """

    results: dict[str, AccuracyEstimate]
    ranking: pd.DataFrame
    differences: pd.DataFrame
    test: str | None

    @property
    def best(self) -> str:
        """The name of the candidate with the best score."""
        return next(iter(self.results))

    @property
    def tied(self) -> list[str]:
        """The candidates that the test cannot tell from the best."""
        p_values = self.ranking["p_value"].iloc[1:]
        return list(p_values.index[p_values >= SIGNIFICANCE])

    @property
    def distinguishable(self) -> bool | None:
        """Whether the best beats every other candidate at the 5% level; None with no test."""
        return None if self.test is None else not self.tied

    @property
    def verdict(self) -> str:
        """The outcome in one sentence."""
        if len(self.results) == 1:
            return f"{self.best} is the only candidate."
        if self.results[self.best].scoring == "calibration_slope":
            return f"{self.best} has the calibration slope that is nearest to 1."
        if self.test is None:
            return (
                f"{self.best} scores best. No significance test applies to this plan: "
                "use k-fold or random subsampling to get one."
            )
        if self.tied:
            others = ", ".join(map(str, self.tied))
            return (
                f"{self.best} scores best, but is not distinguishable from {others} "
                f"({self.test}, 5% level)."
            )
        return f"{self.best} is better than every other candidate ({self.test}, 5% level)."

    def to_dict(self) -> dict[str, Any]:
        """The ranking and the verdict, ready for `json.dumps`."""
        return {
            "best": self.best,
            "distinguishable": self.distinguishable,
            "test": self.test,
            "verdict": self.verdict,
            "ranking": [
                {
                    **result.to_dict(),
                    "difference": _number(row.difference),
                    "difference_interval": [
                        _number(row.difference_low),
                        _number(row.difference_high),
                    ],
                    "p_value": _number(row.p_value),
                }
                for result, row in zip(
                    self.results.values(), self.ranking.itertuples(), strict=True
                )
            ],
        }

    def _title(self) -> str:
        best = self.results[self.best]
        return f"{best.scoring} by {best.plan} on {best.n_rows:,} rows"

    def __repr__(self) -> str:
        table = self.ranking[_SHOWN].to_string(
            float_format=format_score, na_rep="-", index_names=False, max_rows=_MOST_ROWS
        )
        return f"{self._title()}\n{table}\n{self.verdict}"

    def _repr_html_(self) -> str:
        return html_summary(self._title(), self.ranking[_SHOWN], [self.verdict])


def format_score(value: float) -> str:
    """Four decimals, or four digits for a number in large or tiny units."""
    if value == 0 or 1e-3 <= abs(value) < 10:
        return f"{value:.4f}"
    return f"{value:,.2f}" if 10 <= abs(value) < 1e9 else f"{value:.4g}"


def _number(value: float | None) -> float | None:
    # JSON has no NaN.
    return None if value is None or not np.isfinite(value) else float(value)
