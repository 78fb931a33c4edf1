"""``gpuimpute impute``: fit on a table and write it with its gaps filled."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

from gpuimpute.cli.flags import given, named_columns
from gpuimpute.cli.options import (
    AbsentRows,
    Display,
    Input,
    JobOptions,
    Machine,
    Outputs,
    Report,
    Roles,
    Seed,
    Stacked,
)
from gpuimpute.errors import InputError
from gpuimpute.io.options import ReadOptions
from gpuimpute.settings import Setting

if TYPE_CHECKING:
    from gpuimpute.cli.run import Run
    from gpuimpute.io.base import Reader

Forest = Annotated[str, Setting("F", "Who grows the proximity forests: auto, cuml or native.")]
SaveModel = Annotated[str | None, Setting("F", "Keep the fitted model, for 'gpuimpute apply'.")]
MaxFitRows = Annotated[
    int | None, Setting("N", "Fit on a sample of N rows if there are more, then stream.", least=2)
]


@dataclass(frozen=True)
class Fitting:
    """Passed by name to `make_engine`, and not to `multiple_impute`."""

    method: Annotated[str, Setting("M", "auto, proximity, columnwise or rough.")] = "auto"
    effort: Annotated[
        str, Setting("E", "How much time to spend for a lower error: fast, balanced or best.")
    ] = "balanced"
    forest: Forest = "auto"
    max_fit_rows: MaxFitRows = None
    keep_last: Annotated[
        int, Setting("N", "Keep each group's last N rows in the saved model, for 'apply'.", least=0)
    ] = 0


def impute(
    input: Input,
    outputs: Outputs,
    roles: Roles,
    fitting: Fitting,
    absent: AbsentRows,
    *,
    seed: Seed = None,
    save_model: SaveModel = None,
    report: Report = None,
    indicators: Annotated[
        bool, Setting(None, "Append a 0/1 column for each column that has gaps.")
    ] = False,
    display: Display,
    reading: ReadOptions,
    machine: Machine,
    batch: JobOptions,
) -> None:
    """Fill the gaps in a table."""
    from gpuimpute.cli.run import Run
    from gpuimpute.cli.summary import summarise
    from gpuimpute.imputation.engines import make_engine
    from gpuimpute.jobs.files import fit_input, write_fit
    from gpuimpute.jobs.folders import seed_to_resume
    from gpuimpute.seeds import resolve_seed

    run = Run(input, outputs, machine, display, batch)
    run.check_paths(_reads(roles), {"--save-model": save_model, "--report": report})
    if report:
        # Now, so that a missing extra is found before the work.
        from gpuimpute.report.page import impute_report

    settings = _settings(roles) | given(fitting)
    settings["add_indicator"] = indicators
    if fitting.keep_last and save_model is None:
        raise InputError("--keep-last keeps rows in a model, so it needs --save-model.")
    with _opened(run, reading, roles, settings) as opened:
        reader = run.completed(opened, absent, settings)
        target = run.target(reader, settings, settings, fitted_here=True)
        seed = seed_to_resume([target], seed)
        imputer = make_engine(**settings, **run.computing(), random_state=resolve_seed(seed))
        with run.cluster() as workers:
            fit = fit_input(imputer, reader, run.n_bytes, save_model is not None, workers)
            if save_model:
                fit.imputer.save(save_model)
            counts = write_fit(fit, reader, target, workers)
        if report:
            filled = (fit.filled or fit.imputer.fill(fit.rows)).table
            impute_report(report, fit.rows, filled, fit.imputer, sampled_from=reader.n_rows)
        summary = summarise(reader, [run.output], counts, fit.imputer)
    n_fitted = min(len(fit.rows), fit.imputer.max_fit_rows)
    run.finish(summary | {"n_rows_fitted": n_fitted, "model": save_model, "report": report})


def draw(
    input: Input,
    outputs: Outputs,
    roles: Roles,
    *,
    draws: Annotated[
        int | None, Setting("M", "Multiple imputation: write M tables, OUT-1 to OUT-M.", least=2)
    ] = None,
    stacked: Stacked = False,
    forest: Forest = "auto",
    max_fit_rows: MaxFitRows = None,
    seed: Seed = None,
    save_model: SaveModel = None,
    report: Report = None,
    display: Display,
    reading: ReadOptions,
    machine: Machine,
    batch: JobOptions,
) -> None:
    """The mode that ``--draws`` chooses."""
    from gpuimpute.cli.draws import DrawOutputs
    from gpuimpute.cli.run import Run
    from gpuimpute.jobs.draws import fit_draws, write_draws
    from gpuimpute.jobs.folders import seed_to_resume
    from gpuimpute.seeds import resolve_seed
    from gpuimpute.uncertainty.engine import MultipleEngine

    assert draws is not None
    if forest not in ("auto", "native"):
        raise InputError(f"--forest {forest} cannot be combined with --draws.")
    run = Run(input, outputs, machine, display, batch)
    tables = DrawOutputs(run, draws, stacked)
    tables.check_paths(_reads(roles), {"--save-model": save_model, "--report": report})
    if report:
        from gpuimpute.report.draws import draws_report

    settings = _settings(roles)
    if max_fit_rows is not None:
        settings["max_fit_rows"] = max_fit_rows
    with _opened(run, reading, roles, settings) as reader:
        targets = tables.targets(reader, settings, settings, fitted_here=True)
        seed = resolve_seed(seed_to_resume(targets, seed))
        engine = MultipleEngine(draws, **settings, **run.computing(), random_state=seed)
        with run.cluster() as workers:
            engine, rows, made = fit_draws(engine, reader, run.n_bytes, bool(save_model), workers)
            if save_model:
                engine.save(save_model)
            counts = write_draws(engine, reader, targets, workers, stacked=stacked, draws=made)
        if report:
            draws_report(report, made or engine.draw(rows), sampled_from=reader.n_rows)
        summary = tables.summary(reader, engine, counts)
    n_fitted = min(len(rows), engine.max_fit_rows or len(rows))
    run.finish(summary | {"n_rows_fitted": n_fitted, "model": save_model, "report": report})


def _reads(roles: Roles) -> dict[str, str]:
    return {} if roles.rules is None else {"--rules": roles.rules}


def _settings(roles: Roles) -> dict[str, Any]:
    """Read the rules now: a worker may not see their file, and it may change before a resume."""
    from gpuimpute.rules.written import read_rules

    return given(roles) | ({} if roles.rules is None else {"rules": read_rules(roles.rules)})


@contextmanager
def _opened(
    run: Run, reading: ReadOptions, roles: Roles, settings: dict[str, Any]
) -> Iterator[Reader]:
    """Open the input. The rules in `settings` are replaced by ones that suit how it is read."""
    from gpuimpute.io.base import locate
    from gpuimpute.rules.files import in_codes, reading_under, warn_of_unmatched_codes

    unused = [*(roles.ignore or ()), *(roles.group or ())]
    reading = replace(reading, categorical=roles.categorical or (), unused=unused)
    with run.start(), run.open(reading_under(reading, settings.get("rules", {}))) as reader:
        for setting, names in named_columns(roles).items():
            locate(reader.schema.names, names, setting)
        if "rules" in settings:
            settings["rules"] = in_codes(settings["rules"], reader)
            warn_of_unmatched_codes(settings["rules"], reader)
        yield reader
