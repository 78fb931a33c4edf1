"""``gpuimpute apply``: fill new rows with a stored model."""

from typing import Annotated, Any

from typer import Argument, Option

from gpuimpute.cli.options import Display, Input, JobOptions, Machine, Outputs, Stacked
from gpuimpute.errors import InputError
from gpuimpute.io.options import ReadOptions
from gpuimpute.settings import Setting

Model = Annotated[str, Argument(metavar="MODEL", help="A file from --save-model or .save().")]
Check = Annotated[
    bool,
    Option(
        "--check",
        help="First measure the model's errors on these rows. With --strict, fail if they have "
        "risen.",
    ),
]
CheckReport = Annotated[
    str | None, Option(metavar="F.html", help="Check the model, and write a page on its errors.")
]


def apply(
    model: Model,
    input: Input,
    check: Check = False,
    report: CheckReport = None,
    *,
    outputs: Outputs,
    display: Display,
    reading: ReadOptions,
    machine: Machine,
    batch: JobOptions,
    stacked: Stacked = False,
    remember: Annotated[
        bool, Setting(None, "Add these rows to those that --keep-last kept, and rewrite MODEL.")
    ] = False,
) -> None:
    """Fill new rows with a stored model."""
    from gpuimpute.api import load_engine
    from gpuimpute.cli.run import Run
    from gpuimpute.cli.summary import add_check, summarise
    from gpuimpute.io import access
    from gpuimpute.jobs.checking import act_on_check, check_input, warn_of_unfamiliar_input
    from gpuimpute.jobs.files import describe_device, expected_styles, write_applied
    from gpuimpute.rules.files import reading_under
    from gpuimpute.table import align, as_table

    run = Run(input, outputs, machine, display, batch)
    run.check_paths(reads={"MODEL": model}, writes={"--report": report})
    if report is not None:
        from gpuimpute.report.check import check_report
    checks = check or report is not None
    imputer = load_engine(model, **run.computing())
    if remember and not getattr(imputer, "keep_last", 0):
        raise InputError(f"--remember: {model} keeps no rows. Fit it with --keep-last.")
    schema = imputer.schema_
    roles: dict[str, Any] = {"rules": imputer.description_.rules.written(schema)}
    roles["ignore"] = [
        str(c.name) for c in schema.skipped if imputer.ignore and c.reason == "excluded"
    ]
    reading = reading_under(reading, roles["rules"])
    if imputer.method == "multiple":
        from gpuimpute.cli.draws import apply_draws

        if checks:
            raise InputError(
                f"--check and --report measure single fills, but {model} makes draws. Check a "
                "model that was saved from the same rows without --draws."
            )
        return apply_draws(run, model, imputer, roles, reading, stacked)
    if stacked:
        raise InputError(f"--stacked needs a model from --draws, but {model} makes one fill.")
    with run.start(), run.open(reading, expected_styles(imputer)) as reader:
        align(as_table(reader.schema.empty_table()), imputer.schema_)
        target = run.target(reader, roles, access.version(model), fitted_here=False)
        with run.cluster() as cluster:
            options = run.computing()
            used = cluster.call(describe_device, options) if cluster else describe_device(options)
            found = check_input(imputer, reader, run.n_bytes, cluster) if checks else None
            if found is not None:
                act_on_check(found, outputs.strict)
            counts = write_applied(imputer, reader, target, cluster)
        if found is None:
            warn_of_unfamiliar_input(imputer, reader, counts)
        elif report is not None:
            check_report(report, found, imputer)
        summary = summarise(reader, [run.output], counts, imputer)
        add_check(summary, reader, imputer, found)
        if remember:
            for chunk in reader.chunks(run.n_bytes):
                imputer.remember(chunk.table)
            imputer.save(model)
    run.finish(summary | {"device": used, "model": model, "report": report, "remembered": remember})
