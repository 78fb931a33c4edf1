"""Ishioka's figures 1 to 4, with the published settings and with our defaults."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bench import cases, draw, paper_trials
from bench.context import Context, attempt
from bench.paper_trials import DEFAULTS, FOREST, KNN, NEIGHBOURS, PLAIN, PUBLISHED, ROUGH

RATES = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6)
OURS = (PUBLISHED, DEFAULTS)
STYLES = {
    DEFAULTS: "C0o-",
    PUBLISHED: "C1s-",
    FOREST: "C2^--",
    NEIGHBOURS: "C3v--",
    PLAIN: "C5+:",
    ROUGH: "C7x--",
    KNN: "C4d--",
}


@dataclass(frozen=True)
class Experiment:
    title: str
    table: str
    semisupervised: bool
    n_trials: int
    label_rate: float | None = None  # None: as X's rate


EXPERIMENTS = {
    "1": Experiment("Figure 1: spam", "spam", True, 3),
    "2": Experiment("Figure 2: iris", "iris", True, 10),
    "90": Experiment("Spam, 90% of labels hidden", "spam", True, 2, label_rate=0.9),
    "3": Experiment("Figure 3: spam", "spam", False, 2),
    "4": Experiment("Figure 4: iris", "iris", False, 10),
}


def point(context: Context, experiment: Experiment, rate: float) -> dict[str, Any]:
    """Return each method's mean loss at one rate, and the standard errors of the differences."""
    frame, _ = cases.Case(experiment.table).load(context)
    X, y = frame.iloc[:, :-1].to_numpy(), frame.iloc[:, -1].cat.codes.to_numpy()
    losses: dict[str, list[np.ndarray]] = {}
    absent = {}
    for seed in range(1 if context.quick else experiment.n_trials):
        if experiment.semisupervised:
            methods = paper_trials.labels(X, y, rate, experiment.label_rate or rate, seed)
        else:
            methods = paper_trials.residuals(context, X, rate, seed)
        for name, method in methods.items():
            outcome = attempt(lambda method=method: {"loss": method()})
            if outcome["status"] == "ok":
                losses.setdefault(name, []).append(outcome["loss"])
            else:
                absent[name] = outcome
    pooled = {name: np.concatenate(parts) for name, parts in losses.items() if name not in absent}
    stderr = {
        ours: {
            name: np.std(pooled[ours] - loss, ddof=1) / np.sqrt(len(loss))
            for name, loss in pooled.items()
            if name not in OURS
        }
        for ours in OURS
        if ours in pooled
    }
    means = {name: loss.mean() for name, loss in pooled.items()}
    return {"loss": means, "stderr": stderr, "absent": absent}


def run(context: Context) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, experiment in EXPERIMENTS.items():
        result[key] = []
        for rate in RATES[2::4] if context.quick else RATES:
            context.log(f"{experiment.title}, {rate:.0%}")
            outcome = attempt(point, context, experiment, rate)
            result[key].append({"rate": rate, "loss": {}, "absent": {}, **outcome})
    return result


def best_everywhere(points: list[dict[str, Any]], ours: str, rivals: tuple[str, ...]) -> str:
    """Say whether ``ours`` has a lower loss than its rivals at every rate."""
    if any(name not in p["loss"] for p in points for name in (ours, *rivals)):
        return "not measured"
    close, behind = [], []
    for p in points:
        gaps = [(p["loss"][ours] - p["loss"][name], p["stderr"][ours][name]) for name in rivals]
        if any(gap > stderr for gap, stderr in gaps):
            behind.append(f"{p['rate']:.0%}")
        elif any(gap >= 0 for gap, _ in gaps):
            close.append(f"{p['rate']:.0%}")
    if behind:
        return f"**fails** at {', '.join(behind)}"
    return (
        f"holds within one standard error (not ahead at {', '.join(close)})" if close else "holds"
    )


def below(points: list[dict[str, Any]], ours: str, rival: str, claimed: float) -> str:
    """Say whether ``ours`` is at least the share ``claimed`` below ``rival`` at every rate."""
    if any(name not in p["loss"] for p in points for name in (ours, rival)):
        return "not measured"
    gains = [1 - p["loss"][ours] / p["loss"][rival] for p in points]
    verdict = "holds" if min(gains) >= claimed else "**fails**"
    return f"{verdict}: {min(gains):.1%} to {max(gains):.1%}"


def _few_labels(last: dict[str, Any], ours: str) -> str:
    if ours not in last["loss"]:
        return "not measured"
    right = 1 - last["loss"][ours]
    return f"{'holds' if round(right, 2) >= 0.83 else '**fails**'}: {right:.1%}"


def _claims(result: dict[str, Any]) -> str:
    def column(ours: str) -> dict[str, str]:
        classifiers = (FOREST, NEIGHBOURS)
        low = [p for p in result["3"] if p["rate"] <= 0.3]
        return {
            "Figure 1: best at every rate": best_everywhere(result["1"], ours, classifiers),
            "Figure 2: best at every rate": best_everywhere(result["2"], ours, classifiers),
            "90% of labels hidden: best at every rate": best_everywhere(
                result["90"], ours, classifiers
            ),
            "The same, 60% of X hidden: about 83% right": _few_labels(result["90"][-1], ours),
            "Not the paper's: figure 1, ahead of a rough fix and a forest": best_everywhere(
                result["1"], ours, (PLAIN,)
            ),
            "Figure 3: best at every rate": best_everywhere(result["3"], ours, (ROUGH, KNN)),
            "Figure 3: 20% or more below the rough fix": below(result["3"], ours, ROUGH, 0.2),
            "The same, 5-30% hidden": below(low, ours, ROUGH, 0.2),
            "Figure 3: 5% or more below kNN": below(result["3"], ours, KNN, 0.05),
            "The same, at 5-30% hidden": below(low, ours, KNN, 0.05),
            "Figure 4: far (taken as 20%) below the rough fix": below(
                result["4"], ours, ROUGH, 0.2
            ),
        }

    published, defaults = (column(ours) for ours in OURS)
    rows = [[claim, published[claim], defaults[claim]] for claim in published]
    return draw.table(["The paper's claim", "Published settings", "Our defaults"], rows)


def _series(key: str, points: list[dict[str, Any]]) -> dict[str, list[float]]:
    """Return what the paper plots: percent of labels right, or the relative residual."""
    names = [name for name in STYLES if any(name in p["loss"] for p in points)]
    losses = {name: np.array([p["loss"].get(name, np.nan) for p in points]) for name in names}
    right = EXPERIMENTS[key].semisupervised
    return {name: list(100 * (1 - loss) if right else loss) for name, loss in losses.items()}


def _section(result: dict[str, Any], keys: list[str], name: str, unit: str, folder: Path) -> str:
    canvas, axes = draw.figure(1, len(keys))
    for axis, key in zip(axes, keys, strict=True):
        experiment, percents = EXPERIMENTS[key], [100 * p["rate"] for p in result[key]]
        for method, values in _series(key, result[key]).items():
            axis.plot(percents, values, STYLES[method], label=method, markersize=5)
        axis.set(title=experiment.title, xlabel="Cells hidden (%)", ylabel=unit)
    draw.legend(canvas, columns=5)
    return draw.save(canvas, folder, name, unit)


def render(result: dict[str, Any], folder: Path) -> str:
    points = [(key, p) for key in result for p in result[key]]
    notes = {f"{name}: {draw.why(o)}" for _, p in points for name, o in p["absent"].items()}
    notes |= {f"{EXPERIMENTS[k].title}: {draw.why(p)}" for k, p in points if p["status"] != "ok"}
    parts = [
        _claims(result),
        _section(result, ["1", "2", "90"], "paper-labels", "Hidden labels right (%)", folder),
        _section(result, ["3", "4"], "paper-residuals", "Relative residual", folder),
    ]
    return "\n\n".join(parts + sorted(notes))
