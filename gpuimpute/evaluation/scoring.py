"""Turn what a user passes as `scoring` into scores."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from typing import Any

from sklearn.metrics import get_scorer, get_scorer_names

from gpuimpute.errors import InputError
from gpuimpute.evaluation.scores import MEAN_SCORES, Score
from gpuimpute.evaluation.set_scores import SET_SCORES, from_scorer

SCORES: dict[str, Score] = {score.name: score for score in (*MEAN_SCORES, *SET_SCORES)}


def is_several(scoring: Any) -> bool:
    """Whether `scoring` asks for a dict of results."""
    return isinstance(scoring, list | tuple | set | Mapping)


def wants_classes(scoring: Any) -> bool | None:
    """Whether the scores are for classes or for numbers, or None if their names do not tell."""
    for one in _by_key(scoring).values():
        if isinstance(one, str) and one in SCORES and SCORES[one].for_classes is not None:
            return SCORES[one].for_classes
    return None


def choose_scores(scoring: Any, for_classes: bool) -> dict[str, Score]:
    """The scores, each under the key that its result is to have."""
    if scoring is None:
        scoring = "accuracy" if for_classes else "r2"
    return {key: _choose(key, one, for_classes) for key, one in _by_key(scoring).items()}


def _by_key(scoring: Any) -> dict[str, Any]:
    if isinstance(scoring, Mapping):
        by_key = dict(scoring)
    else:
        listed = scoring if is_several(scoring) else [scoring]
        listed = sorted(listed, key=_name_of) if isinstance(listed, set) else listed
        by_key = {_name_of(one): one for one in listed}
        if any(by_key[_name_of(one)] != one for one in listed):
            raise InputError("two scorers have the same name; pass a dict of names to scorers")
    if not by_key:
        raise InputError("scoring is empty; name at least one score")
    return by_key


def _name_of(scorer: Any) -> str:
    if isinstance(scorer, str):
        return scorer
    made = re.match(r"make_scorer\((\w+)", repr(scorer))
    return made[1] if made else str(getattr(scorer, "__name__", type(scorer).__name__))


def _choose(key: str, scoring: Any, for_classes: bool) -> Score:
    if inspect.isfunction(scoring) and scoring.__module__.startswith("sklearn.metrics"):
        raise InputError(f"{key} is a metric, not a scorer; pass make_scorer({key})")
    if callable(scoring):
        return from_scorer(key, scoring)
    choices = [name for name, score in SCORES.items() if score.for_classes in (for_classes, None)]
    name = "auc" if scoring == "roc_auc" else str(scoring)
    if name in choices:
        return SCORES[name]
    if name not in SCORES and name in get_scorer_names():
        return from_scorer(name, get_scorer(name))
    kind = "a classifier" if for_classes else "a regressor"
    why = f"not defined for {kind}" if name in SCORES else "not known"
    raise InputError(
        f"scoring={scoring!r} is {why}; choose from {', '.join(choices)}, or name a scorer of "
        "scikit-learn"
    )
