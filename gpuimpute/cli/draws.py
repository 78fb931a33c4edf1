"""The outputs and the summary of a run that draws tables, and ``apply`` on a model of draws."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gpuimpute.cli.run import Run
from gpuimpute.cli.summary import summarise
from gpuimpute.errors import InputError
from gpuimpute.io import access
from gpuimpute.io.base import Reader
from gpuimpute.io.options import ReadOptions
from gpuimpute.jobs.counts import FillCounts
from gpuimpute.jobs.draws import chunk_bytes_for, worst_counts, write_draws
from gpuimpute.jobs.files import describe_device, expected_styles
from gpuimpute.jobs.folders import FolderJob
from gpuimpute.jobs.streaming import Destination
from gpuimpute.progress import warn_caller
from gpuimpute.table import align, as_table
from gpuimpute.uncertainty.draws import check_stackable
from gpuimpute.uncertainty.engine import MultipleEngine


class DrawOutputs:
    """The numbered outputs of a run that writes m tables, or the one in which they are stacked."""

    def __init__(self, run: Run, m: int, stacked: bool) -> None:
        self.run, self.m, self.stacked, outputs = run, m, stacked, run.outputs
        if stacked and (outputs.mask or outputs.highlight):
            raise InputError(
                "--stacked shows the gaps where .imp is 0. Leave out --mask and --highlight."
            )
        if not stacked and access.is_device(run.output):
            raise InputError(f"The draws are {m} files. Name one with -o, or pass --stacked.")
        self._runs = [replace(run)] if stacked else []
        for k in range(0 if stacked else m):
            url, mask = access.numbered(run.output, k + 1), None if k else run.mask
            self._runs.append(replace(run, outputs=replace(outputs, output=url, mask=mask)))
        for each in self._runs:
            each.n_bytes = chunk_bytes_for(m, run.n_bytes)

    def check_paths(self, reads: Mapping[str, str], writes: Mapping[str, str | None]) -> None:
        for each in (self.run, *self._runs):
            each.check_paths(reads, {"--mask": self.run.mask, **writes})

    def targets(
        self, reader: Reader, roles: Mapping[str, Any], settings: Any, *, fitted_here: bool
    ) -> list[Destination | FolderJob]:
        """As `Run.target`, for each output."""
        n_copies = self.m + 1 if self.stacked else 1
        targets = [
            each.target(
                reader, roles, [settings, self.m, k], fitted_here=fitted_here, n_copies=n_copies
            )
            for k, each in enumerate(self._runs)
        ]
        if self.stacked:
            check_stackable(reader.schema.names)
            if isinstance(targets[0], FolderJob):
                raise InputError("--stacked writes one file. Name it, as in long.parquet.")
        return targets

    def summary(
        self, reader: Reader, engine: MultipleEngine, by_table: list[FillCounts]
    ) -> dict[str, Any]:
        """Describe the run, once it has written its tables."""
        surplus = access.numbered(self.run.output, self.m + 1)
        if not self.stacked and access.exists(surplus):
            warn_caller(f"{surplus} is left from another run. Do not pool it with these tables")
        summary = summarise(reader, [each.output for each in self._runs], worst_counts(by_table))
        tables = [
            {
                "n_filled": counts.filled.total(),
                "n_left": counts.left.total(),
                "n_inapplicable": counts.inapplicable.total(),
            }
            for counts in by_table
        ]
        return summary | {
            "method": "draws",
            "seed": engine.seed_,
            "forest": "native",
            "device": engine.device_,
            "tables": tables,
            "convergence": json.loads(engine.convergence_.to_json(orient="index")),
        }


def apply_draws(
    run: Run, model: str, engine: Any, roles: Mapping[str, Any], reading: ReadOptions, stacked: bool
) -> None:
    """Draw the tables of new rows with the `engine` that was read from the file `model`."""
    tables = DrawOutputs(run, engine.chain_.m, stacked)
    tables.check_paths({"MODEL": model}, {})
    with run.start(), run.open(reading, expected_styles(engine)) as reader:
        align(as_table(reader.schema.empty_table()), engine.schema_)
        targets = tables.targets(reader, roles, access.version(model), fitted_here=False)
        with run.cluster() as workers:
            options = run.computing()
            used = workers.call(describe_device, options) if workers else describe_device(options)
            counts = write_draws(engine, reader, targets, workers, stacked=stacked)
        summary = tables.summary(reader, engine, counts)
    run.finish(summary | {"device": used, "model": model})
