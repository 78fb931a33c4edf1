"""``gpuimpute impute``: fit on a table and write it with its gaps filled."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from gpuimpute.cli import options as shared
from gpuimpute.errors import InputError

if TYPE_CHECKING:
    from gpuimpute.cli.run import Run
    from gpuimpute.io import Source

Target = Annotated[
    str | None,
    Option(metavar="COL", help="The label column: it guides the fill, and its gaps are filled."),
]
Method = Annotated[str, Option(metavar="M", help="auto, proximity, columnwise or rough.")]
Forest = Annotated[
    str, Option(metavar="F", help="Who grows the proximity forests: auto, cuml or native.")
]
Columns = Annotated[
    list[str] | None, Option(metavar="COL", help="Fill only this column; repeat for several.")
]
Predictors = Annotated[
    list[str] | None,
    Option(metavar="COL", help="Let only this column inform the fill; repeat for several."),
]
SaveModel = Annotated[
    str | None, Option(metavar="F", help="Keep the fitted model, for 'gpuimpute apply'.")
]
Indicators = Annotated[
    bool, Option("--indicators", help="Append a 0/1 column for each column that has gaps.")
]
Draws = Annotated[
    int | None,
    Option(min=2, metavar="M", help="Multiple imputation: write M tables, OUT-1 to OUT-M."),
]
MaxFitRows = Annotated[
    int | None,
    Option(min=2, metavar="N", help="Fit on a sample of N rows if there are more, then stream."),
]


def impute(
    input: shared.Input,
    output: shared.Out,
    target: Target = None,
    method: Method = "auto",
    forest: Forest = "auto",
    device: shared.Device = "auto",
    seed: shared.Seed = None,
    columns: Columns = None,
    predictors: Predictors = None,
    categorical: shared.Categorical = None,
    draws: Draws = None,
    save_model: SaveModel = None,
    report: shared.Report = None,
    mask: shared.Mask = None,
    indicators: Indicators = False,
    strict: shared.Strict = False,
    json: shared.Json = False,
    quiet: shared.Quiet = False,
    sep: shared.Sep = None,
    decimal: shared.Decimal = ".",
    thousands: shared.Thousands = None,
    date_format: shared.DateFormat = None,
    skip_rows: shared.SkipRows = 0,
    no_header: shared.NoHeader = False,
    encoding: shared.Encoding = "utf-8",
    na: shared.Na = None,
    jobs: shared.Jobs = None,
    memory: shared.Memory = None,
    max_fit_rows: MaxFitRows = None,
    resume: shared.Resume = False,
    workers: shared.Workers = None,
    scheduler: shared.Scheduler = None,
) -> None:
    """Fill the gaps in a table."""
    from gpuimpute.cli.run import Run
    from gpuimpute.io import locate

    run = Run(input, output, mask, device, jobs, memory, resume, workers, scheduler)
    run.check_paths(writes={"--save-model": save_model, "--report": report})
    reading = shared.read_options(
        sep=sep,
        decimal=decimal,
        thousands=thousands,
        date_format=date_format,
        skip_rows=skip_rows,
        no_header=no_header,
        encoding=encoding,
        na=na,
        categorical=categorical,
    )
    chosen: dict[str, Any] = {"target": target, "columns": columns, "predictors": predictors}
    chosen |= {"categorical": categorical, "max_fit_rows": max_fit_rows}
    settings: dict[str, Any] = {name: value for name, value in chosen.items() if value is not None}
    if draws:
        others: dict[str, object] = {"--method": method != "auto", "--report": report}
        others |= {"--forest": forest not in ("auto", "native")}
        others |= {"--workers": workers, "--scheduler": scheduler}
        others |= {"--save-model": save_model, "--indicators": indicators, "--resume": resume}
        for flag, given in others.items():
            if given:
                raise InputError(f"{flag} cannot be combined with --draws.")
    else:
        settings |= {"method": method, "forest": forest, "add_indicator": indicators}

    with run.start(quiet), run.open(reading) as source:
        names = source.schema.names
        for name in ("columns", "predictors", "categorical"):
            locate(names, settings.get(name, ()), f"--{name}")
        locate(names, [] if target is None else [target], "--target")
        complete = (columns or names) if strict else []
        if draws:
            summary = _draw(run, source, settings, seed, complete, draws)
        else:
            summary = _fill(run, source, settings, seed, complete, save_model, report)
    run.finish(summary, json)


def _fill(
    run: Run,
    source: Source,
    settings: dict[str, Any],
    seed: int | None,
    complete: list[str],
    save_model: str | None,
    report: str | None,
) -> dict[str, Any]:
    from gpuimpute.cli.summary import summarise
    from gpuimpute.imputation.imputers import make_imputer
    from gpuimpute.jobs.files import fit_source, write_fit
    from gpuimpute.jobs.folders import FolderJob
    from gpuimpute.seeds import resolve_seed

    if report:
        # Now, so that a missing extra is found before the work.
        from gpuimpute.report.page import impute_report

    target = run.target(source, complete, settings, fitted_here=True)
    if isinstance(target, FolderJob) and target.seed is not None:
        if seed not in (None, target.seed):
            raise InputError(f"--resume: the finished files have --seed {target.seed}, not {seed}.")
        seed = target.seed
    imputer = make_imputer(**settings, **run.computing(), random_state=resolve_seed(seed))
    with run.cluster() as workers:
        fit = fit_source(imputer, source, run.n_bytes, save_model is not None, workers)
        if save_model:
            fit.imputer.save(save_model)
        counts = write_fit(fit, source, target, workers)
    if report:
        filled = (fit.filled or fit.imputer.fill(fit.rows)).table
        impute_report(report, fit.rows, filled, fit.imputer, sampled_from=source.n_rows)
    summary = summarise(source, [run.output], counts, fit.imputer)
    return summary | {"n_rows_fitted": len(fit.rows), "model": save_model, "report": report}


def _draw(
    run: Run,
    source: Source,
    settings: dict[str, Any],
    seed: int | None,
    complete: list[str],
    draws: int,
) -> dict[str, Any]:
    from dataclasses import replace

    from gpuimpute.backend import get_backend
    from gpuimpute.cli.summary import summarise
    from gpuimpute.imputation.imputers import make_imputer
    from gpuimpute.io import access
    from gpuimpute.jobs.files import COPIES_TO_FIT, check_room, write_table
    from gpuimpute.seeds import resolve_seed
    from gpuimpute.uncertainty.multiple import multiple_impute

    limit = settings.pop("max_fit_rows", make_imputer("auto").max_fit_rows)
    if source.n_rows > limit:
        raise InputError(
            f"--draws fits on every row and holds all {draws} tables in memory, but {source.label} "
            f"has {source.n_rows:,} rows. Raise --max-fit-rows ({limit:,}) to allow that."
        )
    check_room(source, source.n_rows, COPIES_TO_FIT + draws, "--draws")
    if access.is_device(run.output):
        raise InputError(f"--draws writes {draws} files. Name one with -o, such as filled.csv.")
    runs = [
        replace(run, output=access.numbered(run.output, k + 1), mask=None if k else run.mask)
        for k in range(draws)
    ]
    for each in runs:
        each.check_paths()
    targets = [each.target(source, complete, settings, fitted_here=True) for each in runs]
    seed = resolve_seed(seed)
    tables = multiple_impute(source.read(), draws, **settings, **run.computing(), random_state=seed)
    for table, target in zip(tables, targets, strict=True):
        counts = write_table(table, source, target, seed)
    summary = summarise(source, [each.output for each in runs], counts)
    device = get_backend(**run.computing()).description
    return summary | {"method": "draws", "seed": seed, "device": device, "forest": "native"}
