"""Check a stored model on a file, before any of the file is filled."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

import pandas as pd
import pyarrow as pa

from gpuimpute.errors import GpuImputeError
from gpuimpute.imputation.base import Engine
from gpuimpute.imputation.checking import rows_to_check
from gpuimpute.imputation.unfamiliar import warn_of_unfamiliar_counts
from gpuimpute.inspection.finding import listed
from gpuimpute.io.base import Reader
from gpuimpute.jobs.counts import FillCounts
from gpuimpute.jobs.files import read_whole
from gpuimpute.jobs.streaming import take_rows
from gpuimpute.progress import warn_caller
from gpuimpute.settings import mention
from gpuimpute.table import align, as_table

if TYPE_CHECKING:
    from gpuimpute.jobs.cluster import Workers

logger = logging.getLogger("gpuimpute")


class StaleModelError(GpuImputeError):
    """A strict run found that a stored model no longer holds."""


def check_input(
    imputer: Engine, reader: Reader, n_bytes: int, workers: Workers | None
) -> pd.DataFrame:
    """Return what `imputer.check` would for the whole input, while holding only its sample."""
    logger.info("Checking the model on %s", reader.label)
    if imputer.has_keys:
        rows = read_whole(reader, imputer)
    else:
        chosen = rows_to_check(imputer.description_, reader.n_rows, imputer.seed_)
        pieces, start = [reader.schema.empty_table()], 0
        for chunk in reader.chunks(n_bytes):
            pieces.append(take_rows(chunk.table, start, chosen))
            start += len(chunk.table)
        rows = pa.concat_tables(pieces[1:] or pieces).combine_chunks()
    found: pd.DataFrame = workers.call(imputer.measure, rows) if workers else imputer.measure(rows)
    return found


def act_on_check(found: pd.DataFrame, strict: bool) -> None:
    """Warn if the model no longer holds, or fail if the run is `strict`."""
    stale = found[~found["holds"]]
    if stale.empty:
        return
    # The columns that have gaps to fill matter most, and among them those that have grown worst.
    stale = stale.assign(
        is_complete=stale["share_missing"] == 0, ratio=stale["fitted_error"] / stale["error"]
    ).sort_values(["is_complete", "ratio"], kind="stable")
    worst = stale.iloc[0]
    message = (
        f"The model no longer holds for some columns ({listed(stale.index)}). The error of "
        f"{worst.name!r} is {worst['error']:.3g} on these rows, and was "
        f"{worst['fitted_error']:.3g} in the fit. Fit a model on recent rows"
    )
    if strict:
        raise StaleModelError(f"{message}. Nothing was written, because of {mention('strict')}.")
    warn_caller(message)


def warn_of_unfamiliar_input(imputer: Engine, reader: Reader, counts: FillCounts) -> None:
    """Warn as `transform` does, from the `counts` of the whole input."""
    schema, names = imputer.schema_, reader.schema.names
    places = align(as_table(reader.schema.empty_table()), schema)
    n_observed = {
        str(column.name): counts.n_rows - counts.gaps[names[place]]
        for column, place in zip(schema.columns, places, strict=True)
    }
    n_unfamiliar = counts.outside + counts.unseen
    warn_of_unfamiliar_counts(imputer.description_, n_unfamiliar, n_observed, mention("check"))
