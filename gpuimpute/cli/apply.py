"""``gpuimpute apply``: fill new rows with a stored model."""

from typing import Annotated, Any

from typer import Argument

from gpuimpute.cli.options import Batch, Display, Input, Machine, Outputs, Stacked
from gpuimpute.errors import InputError
from gpuimpute.io.options import ReadOptions
from gpuimpute.settings import Setting

Model = Annotated[str, Argument(metavar="MODEL", help="A file from --save-model or .save().")]


def apply(
    model: Model,
    input: Input,
    outputs: Outputs,
    display: Display,
    reading: ReadOptions,
    machine: Machine,
    batch: Batch,
    stacked: Stacked = False,
    remember: Annotated[
        bool, Setting(None, "Add these rows to those that --keep-last kept, and rewrite MODEL.")
    ] = False,
) -> None:
    """Fill new rows with a stored model."""
    from gpuimpute.api import load_engine
    from gpuimpute.cli.run import Run
    from gpuimpute.cli.summary import summarise
    from gpuimpute.io import access
    from gpuimpute.jobs.files import describe_device, expected_styles, write_applied
    from gpuimpute.rules.files import reading_under
    from gpuimpute.table import align, as_table

    run = Run(input, outputs, machine, display, batch)
    run.check_paths(reads={"MODEL": model})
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

        return apply_draws(run, model, imputer, roles, reading, stacked)
    if stacked:
        raise InputError(f"--stacked needs a model from --draws, but {model} makes one fill.")
    with run.start(), run.open(reading, expected_styles(imputer)) as reader:
        align(as_table(reader.schema.empty_table()), imputer.schema_)
        target = run.target(reader, roles, access.version(model), fitted_here=False)
        with run.cluster() as cluster:
            options = run.computing()
            used = cluster.call(describe_device, options) if cluster else describe_device(options)
            counts = write_applied(imputer, reader, target, cluster)
        summary = summarise(reader, [run.output], counts, imputer)
        if remember:
            for chunk in reader.chunks(run.n_bytes):
                imputer.remember(chunk.table)
            imputer.save(model)
    run.finish(summary | {"device": used, "model": model})
