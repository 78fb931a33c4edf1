"""The public functions `estimate_accuracy` and `select_model`. `study.py` does their work."""

import inspect
from collections.abc import Mapping
from typing import Any

from gpuimpute.errors import InputError
from gpuimpute.evaluation.requests import Request
from gpuimpute.evaluation.scoring import is_several
from gpuimpute.evaluation.selection import rank
from gpuimpute.evaluation.study import Study
from gpuimpute.parameters import check_options, checking_options


@checking_options
def estimate_accuracy(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    method: str = "kfold",
    n_splits: int = 10,
    n_repeats: int = 1,
    stratify: bool | str = "auto",
    test_size: float = 1 / 3,
    n_resamples: int = 200,
    groups: Any = None,
    cv: Any = None,
    scoring: Any = None,
    sample_weight: Any = None,
    executor: Any = None,
    device: str = "auto",
    random_state: Any = None,
    n_jobs: int | None = None,
    memory: int | str | None = None,
) -> Any:
    """Estimate how well a learning procedure does on new rows, by refitting it on resamples.

    This package's models fit all resamples in one batch. Any other estimator, and any pipeline,
    is cloned and refitted for each. `estimator` itself is never changed.

    Parameters
    ----------
    estimator : scikit-learn style classifier or regressor
    X : table of shape (n, p)
    y : array-like of shape (n,)
        Rows whose label is missing may help an imputer in a pipeline, and are never scored.
    method : {"kfold", "holdout", "subsampling", "loo", "bootstrap632", "bootstrap632+", "optimism"}
        The last is Efron and Harrell's bootstrap, which corrects the score on the training rows.
    n_splits : int, default 10
        The folds of "kfold".
    n_repeats : int, default 1
        Repeats of "kfold". Above 1, it is also the number of holdouts.
    stratify : "auto" or bool, default "auto"
        Keep the class shares in each resample. "auto" does so for a classifier's folds and
        holdouts, and not for the bootstrap.
    test_size : float or int, default 1/3
        The share, or the number, of rows (or groups) in a holdout.
    n_resamples : int, default 200
        The resamples of "subsampling" and of the bootstrap.
    groups : array-like of shape (n,), optional
        Rows of one group stay on one side of every split.
    cv : scikit-learn splitter, list of (train, test) row numbers, or int, optional
        Used in place of `method`. A whole number is the same as `n_splits`.
    scoring : str, scorer, or a list or dict of them, optional
        For a classifier "accuracy" (the default), "balanced_accuracy", "log_loss", "brier", "auc"
        or "average_precision". For a regressor "r2" (the default), "rmse" or "mae". For both,
        "calibration_slope", or any scikit-learn scorer or its name. Several share one set of fits.
    sample_weight : array-like of shape (n,), optional
        Each row's weight in the fit, the score and the interval, as in a weighted survey.
    executor : concurrent.futures.Executor, optional
        Spreads the resamples over its workers, without changing the result.
    device, n_jobs, memory
        When given, they replace the settings of this package's estimators within `estimator`.
    random_state : int, optional
        Fixes the resamples, and seeds each estimator whose own `random_state` is None.

    Returns
    -------
    AccuracyEstimate
        With `score`, `interval`, `scores` and `predictions`. For a list or dict of scores, a dict
        of such estimates.

    Warns
    -----
    GpuImputeWarning
        When the interval cannot be trusted, with the reason.

    Examples
    --------
    >>> import gpuimpute as gi
    >>> from sklearn.datasets import load_iris
    >>> result = gi.estimate_accuracy(gi.NaiveBayes(), *load_iris(return_X_y=True), random_state=0)
    >>> low, high = result.interval
    >>> 0.85 < low < result.score < high < 1
    True
    """
    request = Request(
        method=method,
        n_splits=n_splits,
        n_repeats=n_repeats,
        stratify=stratify,
        test_size=test_size,
        n_resamples=n_resamples,
        groups=groups,
        cv=cv,
        scoring=scoring,
        sample_weight=sample_weight,
        executor=executor,
        device=device,
        random_state=random_state,
        n_jobs=n_jobs,
        memory=memory,
    )
    estimates, _ = Study([estimator], X, y, request).estimate(estimator)
    return _one_or_several(estimates, scoring)


def select_model(candidates: Mapping[str, Any], X: Any, y: Any, **options: Any) -> Any:
    """Score candidates on the same resamples, rank them, and test each against the best.

    The test is the corrected resampled t-test. It applies to k-fold and random subsampling; for
    other plans there is a ranking and no test.

    Parameters
    ----------
    candidates : dict of name to estimator
        All classifiers, or all regressors.
    X, y, **options
        As for `estimate_accuracy`.

    Returns
    -------
    ModelSelection
        With `best`, `distinguishable`, `ranking` and each candidate's `results`. For a list or
        dict of scores, a dict of such selections.

    Examples
    --------
    >>> import gpuimpute as gi
    >>> from sklearn.datasets import load_iris
    >>> candidates = {"stump": gi.DecisionTreeClassifier(max_depth=1), "bayes": gi.NaiveBayes()}
    >>> choice = gi.select_model(candidates, *load_iris(return_X_y=True), random_state=0)
    >>> choice.best, choice.distinguishable
    ('bayes', True)
    """
    if not isinstance(candidates, Mapping) or not candidates:
        raise InputError("candidates must be a dict of one or more names to estimators")
    defaults = inspect.unwrap(estimate_accuracy).__kwdefaults__
    check_options("select_model", options, defaults)
    study = Study(list(candidates.values()), X, y, Request(**defaults | options))
    by_model = {}
    for name, estimator in candidates.items():
        by_model[name], n_held_out = study.estimate(estimator, str(name))
    test_to_train = study.test_to_train(n_held_out)
    selections = {
        key: rank({name: estimates[key] for name, estimates in by_model.items()}, test_to_train)
        for key in study.scores
    }
    return _one_or_several(selections, study.request.scoring)


def _one_or_several(results: dict[str, Any], scoring: Any) -> Any:
    return results if is_several(scoring) else next(iter(results.values()))
