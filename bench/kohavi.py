"""Kohavi's study (IJCAI 1995): the bias and spread of accuracy estimates on seven tables."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import gpuimpute as gi
from bench import draw
from bench.context import Context, attempt

# Each table's label, and the sample size used in the paper.
TABLES = {
    "breast_cancer": ("Class", 50),
    "chess": ("class", 900),
    "hypothyroid": ("Class", 400),
    "mushroom": ("class", 800),
    "soybean": ("class", 100),
    "vehicle": ("Class", 100),
    "rand": ("label", 100),
}
FOLDS = (2, 5, 10, 20)
BOOTSTRAPS = (1, 2, 5, 10, 20, 50, 100)
N_SAMPLES = 50


def inducers() -> dict[str, Any]:
    return {
        "tree": gi.DecisionTreeClassifier(criterion="entropy", prune=True),
        "unpruned tree": gi.DecisionTreeClassifier(criterion="entropy"),
        "naive Bayes": gi.NaiveBayes(),
    }


def load(context: Context, name: str) -> tuple[pd.DataFrame, np.ndarray]:
    if name == "rand":
        bits = np.random.default_rng(0).integers(2, size=(3000, 21))
        return pd.DataFrame(bits[:, 1:]), bits[:, 0]
    X = context.table(name).dropna(axis=1, how="all")
    y = X.pop(TABLES[name][0]).to_numpy()
    text = [column for column in X if not pd.api.types.is_numeric_dtype(X[column])]
    return X.astype(dict.fromkeys(text, "category")), y


def estimates(model: Any, X: pd.DataFrame, y: np.ndarray, seed: int) -> dict[str, float]:
    """Every estimate of the study, from one sample."""
    # Encoding a small table costs more than fitting it, so all folds go through one call.
    rng, rows = np.random.default_rng(seed), np.arange(len(y))
    plain = rng.permutation(rows)
    by_class = plain[np.argsort(y[plain], kind="stable")]
    plans = {f"{k}-fold": [plain[fold::k] for fold in range(k)] for k in FOLDS}
    plans |= {f"stratified {k}-fold": [by_class[fold::k] for fold in range(k)] for k in FOLDS}
    tests = [test for plan in plans.values() for test in plan]
    splits = [(np.delete(rows, test), test) for test in tests]
    scores = iter(gi.estimate_accuracy(model, X, y, cv=splits, random_state=seed).scores)
    found = {
        name: sum(next(scores) * len(test) for test in plan) / len(y)
        for name, plan in plans.items()
    }
    bootstrap = gi.estimate_accuracy(
        model, X, y, method="bootstrap632+", n_resamples=BOOTSTRAPS[-1], random_state=seed
    )
    assert bootstrap.resubstitution is not None
    for count in BOOTSTRAPS:
        left_out = bootstrap.scores[:count].mean()
        found[f".632 x {count}"] = 0.632 * left_out + 0.368 * bootstrap.resubstitution
    return found | {".632+": bootstrap.score}


def study(context: Context, name: str, model: Any, n_samples: int) -> dict[str, Any]:
    """Draw small samples, estimate from each, and compare with the rows outside it."""
    X, y = load(context, name)
    rng, size = np.random.default_rng(1), TABLES[name][1]
    splits = [np.split(rng.permutation(len(y)), [size]) for _ in range(n_samples)]
    with warnings.catch_warnings():
        # Rare classes and memorising are what is being measured here.
        warnings.simplefilter("ignore", gi.GpuImputeWarning)
        truth = gi.estimate_accuracy(model, X, y, cv=splits, random_state=0).scores
        found = pd.DataFrame(
            estimates(model, X.iloc[sample], y[sample], seed)
            for seed, (sample, _) in enumerate(splits)
        )
    return {
        "true": 100 * float(truth.mean()),
        "bias": (100 * (found.mean() - truth.mean())).to_dict(),
        "spread": (100 * found.std()).to_dict(),
    }


def run(context: Context) -> dict[str, Any]:
    n_samples = 3 if context.quick else N_SAMPLES
    results: dict[str, Any] = {}
    for inducer, model in inducers().items():
        context.log(inducer)
        results[inducer] = {
            name: attempt(study, context, name, model, n_samples) for name in TABLES
        }
    return {"n_samples": n_samples, "inducers": results}


def render(result: dict[str, Any], folder: Path) -> str:
    inducers = {
        inducer: {name: case for name, case in cases.items() if case["status"] == "ok"}
        for inducer, cases in result["inducers"].items()
    }
    text = [
        f"From each table, {result['n_samples']} small samples are drawn. Accuracy is estimated "
        "from the sample alone, and compared with the accuracy on the rows outside it. Bias is the "
        "mean estimate minus the mean true accuracy, and spread is the estimates' standard "
        "deviation, both in points. The tree splits by entropy and is pruned as C4.5 prunes. "
        "`rand` is 20 random bits with a random label. The bootstrap columns use "
        f"{BOOTSTRAPS[-1]} resamples.",
        _findings([case for cases in inducers.values() for case in cases.values()]),
    ]
    shown = ("2-fold", "10-fold", "stratified 10-fold", f".632 x {BOOTSTRAPS[-1]}", ".632+")
    rows = [
        [f"{name}, {inducer}", TABLES[name][1], f"{case['true']:.1f}"]
        + [f"{case['bias'][one]:+.1f} ({case['spread'][one]:.1f})" for one in shown]
        for inducer, cases in inducers.items()
        for name, case in cases.items()
    ]
    header = ["Bias (and spread)", "Sample", "True %", *shown[:3], ".632", ".632+"]
    text.append(draw.table(header, rows))
    absent = {
        f"{name} ({draw.why(case)})"
        for cases in result["inducers"].values()
        for name, case in cases.items()
        if case["status"] != "ok"
    }
    if absent:
        text.append(f"Not measured: {'; '.join(sorted(absent))}.")
    folds = {"-": "{}-fold", "--": "stratified {}-fold"}
    text += [
        "Solid lines are plain folds, and dashed lines stratified ones.",
        _plot(inducers, folder, "kohavi-folds", "folds", FOLDS, folds),
        _plot(
            inducers, folder, "kohavi-bootstrap", ".632 resamples", BOOTSTRAPS, {"-": ".632 x {}"}
        ),
    ]
    return "\n\n".join(text)


def _findings(cases: list[dict[str, Any]]) -> str:
    bias = pd.DataFrame([case["bias"] for case in cases])
    spread = pd.DataFrame([case["spread"] for case in cases])
    bootstrap, n = f".632 x {BOOTSTRAPS[-1]}", len(cases)
    plain = [f"{k}-fold" for k in FOLDS]
    stratified = [f"stratified {k}-fold" for k in FOLDS]
    ranked = bias[["2-fold", "10-fold", "stratified 10-fold", bootstrap, ".632+"]].abs().max()
    rows = [
        [
            "Few folds are pessimistic",
            "Mean bias " + ", ".join(f"{bias[one].mean():+.1f} at {one}" for one in plain),
        ],
        [
            "Stratifying helps",
            f"Mean absolute bias {bias[stratified].abs().mean(axis=None):.2f} against "
            f"{bias[plain].abs().mean(axis=None):.2f}; mean spread "
            f"{spread[stratified].mean(axis=None):.2f} against {spread[plain].mean(axis=None):.2f}",
        ],
        [
            "The bootstrap has low variance",
            f".632 spreads less than stratified 10-fold in "
            f"{(spread[bootstrap] < spread['stratified 10-fold']).sum()} of {n} cases",
        ],
        [
            "but can be far too optimistic",
            f"Its largest bias is {bias[bootstrap].max():+.1f}; that of .632+, which came after "
            f"the paper, is {bias['.632+'].max():+.1f}",
        ],
        [
            "Use stratified 10-fold",
            "Worst absolute bias: "
            + ", ".join(f"{name} {value:.1f}" for name, value in ranked.sort_values().items()),
        ],
    ]
    return draw.table(["The paper", f"Here, over {n} pairs of table and model"], rows)


def _plot(
    inducers: dict[str, dict[str, Any]],
    folder: Path,
    name: str,
    label: str,
    counts: tuple[int, ...],
    series: dict[str, str],
) -> str:
    canvas, axes = draw.figure(2, len(inducers), sharex=True, sharey="row")
    for column, (inducer, cases) in enumerate(inducers.items()):
        for measure, axis in zip(("bias", "spread"), axes[column :: len(inducers)], strict=True):
            for table, case in cases.items():
                for style, key in series.items():
                    axis.plot(
                        counts,
                        [case[measure][key.format(count)] for count in counts],
                        style,
                        color=f"C{list(TABLES).index(table)}",
                        label=table if style == "-" else None,
                    )
            axis.axhline(0, color="black", linewidth=0.8)
            axis.set_xscale("log")
            axis.set_xticks(counts, list(map(str, counts)))
            axis.minorticks_off()
            axis.set(ylabel=f"{measure}, points" if column == 0 else "")
        axes[column].set_title(inducer)
        axes[column + len(inducers)].set_xlabel(label)
    draw.legend(canvas, len(TABLES))
    return draw.save(canvas, folder, name, f"Bias and spread against the number of {label}")
