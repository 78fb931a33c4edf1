"""Fill a folder of Parquet files into a folder like it, and carry on after a kill.

There is no state besides the outputs. Each file appears only when complete, and its footer records
the job that wrote it.
"""

from __future__ import annotations

import hashlib
import json
import logging
import posixpath
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from gpuimpute._version import __version__
from gpuimpute.errors import InputError
from gpuimpute.io import access
from gpuimpute.io.parquet import FolderReader, ParquetReader, list_folder
from gpuimpute.jobs.counts import FillCounts
from gpuimpute.jobs.streaming import ChunkFiller, Destination, fill_file
from gpuimpute.progress import share_done
from gpuimpute.settings import mention

logger = logging.getLogger("gpuimpute")

FOOTER_KEY = "gpuimpute.job"


@dataclass(frozen=True)
class FileTask:
    """One file to fill. It is small, and can be sent to a worker that sees the same storage."""

    part: ParquetReader
    first_row: int
    output: Destination
    stamp: dict[str, Any]

    def run(self, filler: ChunkFiller) -> FillCounts:
        self.make_folders()
        return fill_file(
            self.part, filler, self.output, first_row=self.first_row, footer=self.footer
        )

    def make_folders(self) -> None:
        for url in self.output.urls:
            system, path = access.resolve(url)
            system.makedirs(posixpath.dirname(path), exist_ok=True)

    def footer(self, counts: FillCounts) -> dict[str, str]:
        return {FOOTER_KEY: json.dumps(self.stamp | {"tally": vars(counts)})}


class FolderJob:
    """The files of one run, and which of them an earlier run has finished.

    Parameters
    ----------
    settings : JSON-safe
        Everything besides the seed that decides the output.
    fitted_here : bool
        The model is fitted on this input, so that a change to one file affects all outputs.

    Attributes
    ----------
    finished : dict
        The counts of each file that is finished, by its name.
    seed : int or None
        The seed of the finished files, if there are any.
    """

    def __init__(
        self,
        reader: FolderReader,
        output: Destination,
        settings: Any,
        *,
        fitted_here: bool,
        resume: bool,
    ) -> None:
        self.reader, self.output = reader, output
        for folder in output.urls:
            _check_folder(folder, reader)
        versions = {name: access.version(part.url) for name, part in reader.parts.items()}
        shared = _digest([settings, output.mask, output.strict, versions if fitted_here else None])
        self._jobs = {name: _digest([shared, version]) for name, version in versions.items()}
        self.finished: dict[str, FillCounts] = {}
        self.seed: int | None = None
        masks = set(list_folder(output.mask)[0] if resume and output.mask else ())
        for name in list_folder(output.url)[0] if resume else ():
            stamp = _read_stamp(access.join(output.url, name))
            # The first two releases, which were both numbered 0.1.0, did not record their number.
            if stamp and (release := stamp.get("release", "0.1.0")) != __version__:
                raise InputError(
                    f"{mention('resume')}: {access.join(output.url, name)} was written by "
                    f"gpuimpute {release}, and this is {__version__}. Finish the job with that "
                    f"release, or leave out {mention('resume')} to write every file again."
                )
            if stamp.get("job") != self._jobs[name] or self.seed not in (None, stamp["seed"]):
                raise InputError(
                    f"{mention('resume')}: {access.join(output.url, name)} was written from other "
                    f"input or with other settings. Leave out {mention('resume')} to write every "
                    "file again."
                )
            self.seed = stamp["seed"]
            if output.mask is None or name in masks:
                self.finished[name] = FillCounts.from_dict(stamp["tally"])

    def run(
        self, seed: int, execute: Callable[[list[FileTask]], Iterable[FillCounts]]
    ) -> FillCounts:
        """Have `execute` write the files that are not finished, and count those of all."""

        def one_by_one(tasks: list[tuple[FileTask, ...]]) -> Iterator[list[FillCounts]]:
            return ([counts] for counts in execute([task for (task,) in tasks]))

        return run_together([self], seed, one_by_one)[0]

    def tasks(self, seed: int, skipped: Collection[str]) -> Iterator[FileTask]:
        first_row = 0
        for name, part in self.reader.parts.items():
            if name not in skipped:
                url, *masks = (access.join(access.identity(u), name) for u in self.output.urls)
                output = replace(self.output, url=url, mask=masks[0] if masks else None)
                stamp = {"job": self._jobs[name], "seed": seed, "release": __version__}
                yield FileTask(part, first_row, output, stamp)
            first_row += part.n_rows


def run_together(
    jobs: Sequence[FolderJob],
    seed: int,
    execute: Callable[[list[tuple[FileTask, ...]]], Iterable[list[FillCounts]]],
) -> list[FillCounts]:
    """Run jobs that write one input into several folders, and return the counts of each.

    `execute` gets, for each input file that some job has not finished, a task of every job.
    """
    parts = jobs[0].reader.parts
    finished = dict.fromkeys(name for name in parts if all(name in job.finished for job in jobs))
    totals = [FillCounts(n_files_skipped=len(finished)) for _ in jobs]
    for total, job in zip(totals, jobs, strict=True):
        for name in finished:
            total.add(job.finished[name])
    if finished:
        logger.info("Skipping %d finished files", len(finished))
    tasks = list(zip(*(job.tasks(seed, finished) for job in jobs), strict=True))
    for by_job in execute(tasks):
        for total, counts in zip(totals, by_job, strict=True):
            total.add(counts)
        written = totals[0].n_files, len(parts)
        logger.info("Written %d of %d files", *written, extra=share_done("files", *written))
    for folder in (url for job in jobs for url in job.output.urls):
        _sweep(folder)
    return totals


def seed_to_resume(targets: Iterable[Destination | FolderJob], seed: int | None) -> int | None:
    """Return the seed of the files that an earlier run finished, or else the one that was given."""
    for target in targets:
        if isinstance(target, FolderJob) and target.seed is not None:
            if seed not in (None, target.seed):
                raise InputError(
                    f"{mention('resume')}: the finished files have {mention('seed', target.seed)}, "
                    f"not {seed}."
                )
            seed = target.seed
    return seed


def _check_folder(folder: str, reader: FolderReader) -> None:
    system, path = access.resolve(folder)
    if system.isfile(path):
        raise InputError(f"Cannot write the folder {folder}: a file has that name.")
    if strangers := set(list_folder(folder)[0]) - set(reader.parts):
        raise InputError(
            f"{folder} already holds {min(strangers)}, which would be read as part of the result. "
            "Name a new folder."
        )


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _read_stamp(url: str) -> dict[str, Any]:
    try:
        with access.open_bytes(url) as file:
            return dict(json.loads((pq.read_metadata(file).metadata or {})[FOOTER_KEY.encode()]))
    except (pa.ArrowException, OSError, KeyError, ValueError):
        return {}


def _sweep(folder: str) -> None:
    """Remove the partial files that killed runs and workers left."""
    system, root = access.resolve(folder)
    system.invalidate_cache()
    for path in system.find(root):
        if access.is_partial(path):
            system.rm_file(path)
