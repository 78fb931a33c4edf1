"""``gpuimpute evaluate``: how well a column can be predicted from the others."""

from __future__ import annotations

import logging
import time
from dataclasses import replace
from json import dumps
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from gpuimpute._version import __version__
from gpuimpute.cli import options as shared
from gpuimpute.cli.console import make_console, printable, progress
from gpuimpute.errors import InputError
from gpuimpute.io.options import ReadOptions

if TYPE_CHECKING:
    import pyarrow as pa
    from rich.table import Table

    from gpuimpute.evaluation.results import ModelSelection

Target = Annotated[str, Option(metavar="COL", help="The column to predict.")]
Method = Annotated[
    str,
    Option(
        metavar="M",
        help="kfold, holdout, subsampling, loo, bootstrap632, bootstrap632+ or optimism.",
    ),
]
Models = Annotated[
    list[str] | None,
    Option(
        "--model",
        metavar="NAME",
        help="forest (the default), random-splits, tree, pruned-tree, naive-bayes or baseline; "
        "repeat to compare several.",
    ),
]
Impute = Annotated[
    str | None,
    Option(
        metavar="M",
        help="Fill gaps within each resample: auto, proximity, columnwise or rough. "
        "By default the models take gaps as they are.",
    ),
]
Scoring = Annotated[
    list[str] | None,
    Option(
        metavar="S",
        help="For classes: accuracy, balanced_accuracy, log_loss, brier, auc or average_precision. "
        "For numbers: r2, rmse or mae. For both: calibration_slope, or the name of a scikit-learn "
        "scorer. Repeat it for several.",
    ),
]
Weights = Annotated[
    str | None,
    Option(metavar="COL", help="Weigh each row by this column, in the fit and in the score."),
]
Task = Annotated[
    str | None,
    Option(metavar="T", help="classification or regression. By default told from the target."),
]
Folds = Annotated[int, Option(min=2, metavar="K", help="Folds of kfold.")]
Repeats = Annotated[int, Option(min=1, metavar="N", help="Repeats of kfold.")]
Resamples = Annotated[
    int, Option(min=1, metavar="N", help="Resamples of subsampling and the bootstrap.")
]
TestSize = Annotated[
    float, Option(metavar="SHARE", show_default="1/3", help="The share of rows in a holdout.")
]
NoStratify = Annotated[bool, Option("--no-stratify", help="Let class shares vary between folds.")]
Groups = Annotated[
    str | None, Option(metavar="COL", help="Rows that share this column's value stay together.")
]
Drop = Annotated[
    list[str] | None, Option(metavar="COL", help="Do not predict from it; repeat for several.")
]
Trees = Annotated[int, Option(min=1, metavar="N", help="Trees in a forest.")]


def evaluate(
    input: shared.Input,
    target: Target,
    method: Method = "kfold",
    models: Models = None,
    impute: Impute = None,
    scoring: Scoring = None,
    task: Task = None,
    folds: Folds = 10,
    repeats: Repeats = 1,
    resamples: Resamples = 200,
    test_size: TestSize = 1 / 3,
    no_stratify: NoStratify = False,
    groups: Groups = None,
    weights: Weights = None,
    drop: Drop = None,
    categorical: shared.Categorical = None,
    trees: Trees = 100,
    seed: shared.Seed = None,
    report: shared.Report = None,
    *,
    display: shared.Display,
    reading: ReadOptions,
    machine: shared.Machine,
) -> None:
    """Estimate how well a column can be predicted from the others."""
    from gpuimpute.backend import get_backend
    from gpuimpute.evaluation.estimate import select_model
    from gpuimpute.io.base import locate
    from gpuimpute.io.formats import open_reader
    from gpuimpute.table.limits import MAX_FIT_ROWS, check_limit

    started = time.monotonic()
    reading = replace(reading, categorical=categorical or (), unused=drop or ())
    if report is not None:
        _check_report(report, input)
        from gpuimpute.report.evaluation import evaluate_report

    # An imputer would report its passes anew in every resample.
    with progress(display.quiet, without="gpuimpute.imputation") as warnings:
        backend = get_backend(machine.device, machine.jobs, machine.memory)
        logging.getLogger("gpuimpute").info("Reading %s", input)
        with open_reader(input, reading) as reader:
            roles = {"target": target, "groups": groups, "weights": weights}
            named = {flag: [name] for flag, name in roles.items() if name is not None}
            for flag, names in (named | {"drop": drop, "categorical": categorical}).items():
                locate(reader.schema.names, names or [], flag)
            check_limit(reader.n_rows, MAX_FIT_ROWS, "the table has {} rows", "pass a sample")
            table, label = reader.read(), reader.label
        unused = {*roles.values(), *(drop or ())}
        features = [name for name in table.column_names if name not in unused]
        if not features:
            raise InputError(f"{label} has no column to predict {target!r} from.")
        task = _settle_task(task, scoring, table, target, target in (categorical or ()))
        declared = [name for name in categorical or () if name in features] or None
        selections = select_model(
            {name: _make(name, task, trees, impute, declared) for name in models or ["forest"]},
            table.select(features),
            table[target],
            method=method,
            n_splits=folds,
            n_repeats=repeats,
            n_resamples=resamples,
            test_size=test_size,
            stratify=False if no_stratify else "auto",
            groups=None if groups is None else table[groups],
            scoring=scoring or ["accuracy" if task == "classification" else "r2"],
            sample_weight=None if weights is None else table[weights],
            device=machine.device,
            random_state=seed,
            n_jobs=machine.jobs,
            memory=machine.memory,
        )
        if report is not None:
            evaluate_report(report, selections)

    run: dict[str, Any] = {"input": label, "target": target, "task": task, "impute": impute}
    run |= {"weights": weights, "report": report, "warnings": warnings}
    run["seconds"] = round(time.monotonic() - started, 2)
    if display.json:
        by_score = {
            key: selection.results[selection.best].to_dict() | selection.to_dict()
            for key, selection in selections.items()
        }
        first = next(iter(by_score.values()))
        summary = first | {"by_score": by_score} | run | {"version": __version__}
        print(dumps(summary, indent=2, allow_nan=False))
    else:
        _print_results(list(selections.values()), run, backend.description)


def _check_report(report: str, input: str) -> None:
    from gpuimpute.io import access

    if not report or report == access.STREAM:
        raise InputError(f"--report needs the name of a file; got {report!r}.")
    if input != access.STREAM and access.identity(report) == access.identity(input):
        raise InputError(f"--report {report} is also the input. Choose another name.")
    access.check_writable(report)


def _settle_task(
    task: str | None, scoring: list[str] | None, table: pa.Table, target: str, categorical: bool
) -> str:
    from gpuimpute.evaluation.scoring import wants_classes
    from gpuimpute.table import as_table, infer_schema

    if task not in (None, "classification", "regression"):
        raise InputError(f"--task must be classification or regression; got {task!r}.")
    if task is not None:
        return task
    labels = as_table(table.select([target]))
    if labels.gap_counts()[0] == labels.n_rows:
        raise InputError(f"--target: column {target!r} has no values.")
    kind = labels.read(0).kind
    for_classes = wants_classes(scoring) if scoring else None
    if kind in ("float", "integer") and for_classes is not None and not categorical:
        return "classification" if for_classes else "regression"
    kind = infer_schema(labels, categorical=[0] if categorical else None, label=0).columns[0].kind
    if kind not in ("categorical", "float", "integer"):
        raise InputError(f"--target: column {target!r} must hold classes or numbers, not {kind}.")
    return "classification" if kind == "categorical" else "regression"


def _make(name: str, task: str, trees: int, impute: str | None, declared: list[str] | None) -> Any:
    from sklearn.dummy import DummyClassifier, DummyRegressor
    from sklearn.pipeline import make_pipeline

    from gpuimpute.models.decision_tree import DecisionTreeClassifier
    from gpuimpute.models.naive_bayes import NaiveBayes
    from gpuimpute.models.random_forest import RandomForestClassifier, RandomForestRegressor

    classifies = task == "classification"
    forest = RandomForestClassifier if classifies else RandomForestRegressor
    choices = {"forest": forest(trees), "random-splits": forest(trees, splitter="random")}
    if classifies:
        choices["tree"] = DecisionTreeClassifier(criterion="entropy")
        choices["pruned-tree"] = DecisionTreeClassifier(criterion="entropy", prune=True)
        choices["naive-bayes"] = NaiveBayes()
    if name == "baseline":
        return DummyClassifier() if classifies else DummyRegressor()
    if name not in choices:
        raise InputError(
            f"--model: for {task}, choose {', '.join(choices)} or baseline, not {name!r}."
        )
    model = choices[name].set_params(categorical=declared)
    if impute is None:
        return model
    from gpuimpute.imputation.imputers import make_imputer

    return make_pipeline(make_imputer(impute, categorical=declared), model)


def _ranking_table(selection: ModelSelection) -> Table:
    from rich.table import Table

    from gpuimpute.evaluation.results import format_score

    best = selection.results[selection.best]
    several, tested = len(selection.results) > 1, selection.test is not None
    titles = [best.scoring, "95% interval"]
    if best.optimism is not None:
        titles += ["apparent", "optimism"]
    table = Table("model", box=None, pad_edge=False, header_style="bold")
    for title in [*titles, *["difference"] * several, *["p"] * tested]:
        table.add_column(title, justify="right")
    for row, result in zip(selection.ranking.itertuples(), selection.results.values(), strict=True):
        cells = [format_score(row.score), f"{format_score(row.low)} to {format_score(row.high)}"]
        if result.optimism is not None and result.resubstitution is not None:
            cells += [format_score(result.resubstitution), format_score(result.optimism)]
        if result is not best:
            cells += [format_score(row.difference), *[f"{row.p_value:.2g}"] * tested]
        table.add_row(row.Index, *cells)
    return table


def _print_results(selections: list[ModelSelection], run: dict[str, Any], device: str) -> None:
    console, bests = make_console(), [one.results[one.best] for one in selections]
    best = bests[0]

    def say(text: str, style: str = "") -> None:
        console.print(printable(text), style=style, soft_wrap=True)

    kind = "a number" if best.classes is None else f"{len(best.classes)} classes"
    say(f"Predicting {run['target']} ({kind}) in {run['input']}, {best.n_rows:,} rows.", "bold")
    for selection in selections:
        console.print("", _ranking_table(selection), sep="\n")
        if len(selection.results) > 1:
            say(selection.verdict)
    say("")
    has_positives = any(one.scoring == "average_precision" for one in bests)
    if has_positives and best.classes is not None and len(best.classes) == 2:
        say(f"The positive class is {best.classes[1]}.")
    if run["weights"]:
        say(f"Each row was weighted by {run['weights']}.")
    if best.n_unlabelled:
        say(f"Rows with no {run['target']}, which were not scored: {best.n_unlabelled:,}.")
    if run["impute"]:
        say(f"Gaps were filled anew in each resample, by the {run['impute']} method.")
    say(f"Estimated by {best.plan}.")
    for one in bests:
        say(f"Interval of {one.scoring}: {one.interval_method}.")
    say(f"Seed {best.seed}, on {device}, in {run['seconds']:.1f} s.")
    if run["report"]:
        say(f"Wrote {run['report']}.")
