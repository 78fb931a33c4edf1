"""``gpuimpute apply``: fill new rows with a stored model."""

from typing import Annotated

from typer import Argument

from gpuimpute.cli import options as shared

Model = Annotated[str, Argument(metavar="MODEL", help="A file from --save-model or .save().")]


def apply(
    model: Model,
    input: shared.Input,
    output: shared.Out,
    device: shared.Device = "auto",
    mask: shared.Mask = None,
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
    resume: shared.Resume = False,
    workers: shared.Workers = None,
    scheduler: shared.Scheduler = None,
) -> None:
    """Fill new rows with a stored model."""
    from gpuimpute.api import load
    from gpuimpute.cli.run import Run
    from gpuimpute.cli.summary import summarise
    from gpuimpute.io import access
    from gpuimpute.jobs.files import describe_device, expected_styles, write_applied
    from gpuimpute.table import align, as_table

    run = Run(input, output, mask, device, jobs, memory, resume, workers, scheduler)
    run.check_paths(reads={"MODEL": model})
    reading = shared.read_options(
        sep=sep,
        decimal=decimal,
        thousands=thousands,
        date_format=date_format,
        skip_rows=skip_rows,
        no_header=no_header,
        encoding=encoding,
        na=na,
    )
    with run.start(quiet):
        imputer = load(model).set_params(**run.computing())
        with run.open(reading, expected_styles(imputer)) as source:
            align(as_table(source.schema.empty_table()), imputer.schema_)
            complete = source.schema.names if strict else []
            target = run.target(source, complete, access.version(model), fitted_here=False)
            with run.cluster() as cluster:
                options = run.computing()
                used = (
                    cluster.call(describe_device, options) if cluster else describe_device(options)
                )
                counts = write_applied(imputer, source, target, cluster)
            summary = summarise(source, [output], counts, imputer)
    run.finish(summary | {"device": used, "model": model}, json)
