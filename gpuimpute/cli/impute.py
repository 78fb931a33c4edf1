"""``gpuimpute impute``: fit on a table and write it with its gaps filled."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

from gpuimpute.cli.flags import given, named_columns
from gpuimpute.cli.options import Batch, Display, Input, Machine, Outputs, Report, Roles, Seed
from gpuimpute.errors import InputError
from gpuimpute.io.options import ReadOptions
from gpuimpute.settings import Setting

if TYPE_CHECKING:
    from gpuimpute.cli.run import Run
    from gpuimpute.io.base import Reader

Forest = Annotated[str, Setting("F", "Who grows the proximity forests: auto, cuml or native.")]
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


def impute(
    input: Input,
    outputs: Outputs,
    roles: Roles,
    fitting: Fitting,
    *,
    seed: Seed = None,
    save_model: Annotated[
        str | None, Setting("F", "Keep the fitted model, for 'gpuimpute apply'.")
    ] = None,
    report: Report = None,
    indicators: Annotated[
        bool, Setting(None, "Append a 0/1 column for each column that has gaps.")
    ] = False,
    display: Display,
    reading: ReadOptions,
    machine: Machine,
    batch: Batch,
) -> None:
    """Fill the gaps in a table."""
    from gpuimpute.cli.run import Run
    from gpuimpute.cli.summary import summarise
    from gpuimpute.imputation.engines import make_engine
    from gpuimpute.jobs.files import fit_input, write_fit
    from gpuimpute.jobs.folders import FolderJob
    from gpuimpute.seeds import resolve_seed

    run = Run(input, outputs, machine, display, batch)
    run.check_paths(_reads(roles), {"--save-model": save_model, "--report": report})
    if report:
        # Now, so that a missing extra is found before the work.
        from gpuimpute.report.page import impute_report

    settings = _settings(roles) | given(fitting)
    settings["add_indicator"] = indicators
    with _opened(run, reading, roles, settings) as reader:
        target = run.target(reader, settings, settings, fitted_here=True)
        if isinstance(target, FolderJob) and target.seed is not None:
            if seed not in (None, target.seed):
                raise InputError(
                    f"--resume: the finished files have --seed {target.seed}, not {seed}."
                )
            seed = target.seed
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
    stacked: Annotated[
        bool, Setting(None, "Write the input and its draws as one table, with .imp and .id.")
    ] = False,
    forest: Forest = "auto",
    max_fit_rows: MaxFitRows = None,
    seed: Seed = None,
    report: Report = None,
    display: Display,
    reading: ReadOptions,
    machine: Machine,
) -> None:
    """The mode that ``--draws`` chooses."""
    from gpuimpute.backend import get_backend
    from gpuimpute.cli.run import Run
    from gpuimpute.cli.summary import summarise
    from gpuimpute.imputation.base import DEFAULT_FIT_ROWS
    from gpuimpute.io import access
    from gpuimpute.jobs.files import COPIES_TO_FIT, check_room, write_stacked, write_table
    from gpuimpute.seeds import resolve_seed
    from gpuimpute.uncertainty.multiple import multiple_impute

    assert draws is not None
    if forest not in ("auto", "native"):
        raise InputError(f"--forest {forest} cannot be combined with --draws.")
    run = Run(input, outputs, machine, display)
    if stacked and (outputs.mask or outputs.highlight):
        raise InputError(
            "--stacked shows the gaps where .imp is 0. Leave out --mask and --highlight."
        )
    if not stacked and access.is_device(run.output):
        raise InputError(f"--draws writes {draws} files. Name one with -o, or pass --stacked.")
    runs = [run]
    for k in range(0 if stacked else draws):
        url, mask = access.numbered(run.output, k + 1), None if k else run.mask
        runs.append(replace(run, outputs=replace(outputs, output=url, mask=mask)))
    for each in runs:
        each.check_paths(_reads(roles), {"--report": report})
    if report:
        from gpuimpute.report.draws import draws_report

    runs = runs[1:] or runs
    settings, seed, limit = _settings(roles), resolve_seed(seed), max_fit_rows or DEFAULT_FIT_ROWS
    with _opened(run, reading, roles, settings) as reader:
        if reader.n_rows > limit:
            raise InputError(
                f"--draws fits on every row and holds all {draws} tables in memory, but "
                f"{reader.label} has {reader.n_rows:,} rows. Raise --max-fit-rows ({limit:,}) to "
                "allow that."
            )
        check_room(reader, reader.n_rows, COPIES_TO_FIT + draws, "Lower --draws")
        n_copies = draws + 1 if stacked else 1
        targets = [
            each.target(reader, settings, settings, fitted_here=True, n_copies=n_copies)
            for each in runs
        ]
        tables = multiple_impute(
            reader.read(), draws, **settings, **run.computing(), random_state=seed
        )
        if stacked:
            counts = write_stacked(tables, reader, targets[0])
        for table, left, target in zip(
            tables, tables.inapplicable, () if stacked else targets, strict=False
        ):
            counts = write_table(table, left, reader, target, seed)
        if report:
            draws_report(report, tables)
        summary = summarise(reader, [each.output for each in runs], counts)
    summary |= {"method": "draws", "seed": seed, "forest": "native", "report": report}
    summary["convergence"] = json.loads(tables.convergence.to_json(orient="index"))
    run.finish(summary | {"device": get_backend(**run.computing()).description})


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
