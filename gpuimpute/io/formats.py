"""The file formats, and which of them reads an input or writes an output."""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from gpuimpute.backend.base import stage
from gpuimpute.errors import InputError
from gpuimpute.io import access
from gpuimpute.io.base import Expected, Format, Planned, Reader, Write, Writing
from gpuimpute.io.delimited.reader import TextReader
from gpuimpute.io.delimited.writer import CSV
from gpuimpute.io.excel.formats import WORKBOOK
from gpuimpute.io.extended import ExtendedReader
from gpuimpute.io.labelled.formats import SAS, SAS_TRANSPORT, SPSS, STATA
from gpuimpute.io.limits import check_expansion
from gpuimpute.io.options import ReadOptions
from gpuimpute.io.parquet import PARQUET, FolderReader
from gpuimpute.progress import warn_caller
from gpuimpute.settings import mention

FORMATS = (PARQUET, CSV, WORKBOOK, STATA, SPSS, SAS, SAS_TRANSPORT)

_FOREIGN = {
    b"\x1f\x8b": "gzip data. Decompress it, or give it a name that ends in .gz",
    b"\x28\xb5\x2f\xfd": "Zstandard data. Install zstandard, and give it a name that ends in .zst",
    b"ARROW1": "an Arrow file. Save it as Parquet",
    b"SQLite format": "a database. Export the table as CSV or Parquet",
    b'[{"': "JSON. Save the table as CSV or Parquet",
    b'{"': "JSON. Save the table as CSV or Parquet",
}
_UNWRITABLE = re.compile(
    r"\.(xls|xlsb|ods|numbers|jsonl?|ndjson|xml|html?|feather|arrow|ipc|orc|avro|pkl|pickle|zst|np[yz]"
    r"|rds|rda|rdata|por|zsav|sas7bdat|xpt|mat|h5|hdf5?|nc|db|sqlite3?|duckdb|arff|pdf|docx)"
)


@contextmanager
def open_reader(
    url: str | os.PathLike[str],
    options: ReadOptions | None = None,
    expected: Expected = None,
) -> Iterator[Reader]:
    """Open a file, a folder of Parquet files, or ``-`` for standard input."""
    url, options = os.fspath(url), options or ReadOptions()
    if not access.is_device(url):
        yield _open_stored(url, url, options, expected)
        return
    if url == access.STREAM and sys.stdin.isatty():
        raise InputError("Nothing is piped to standard input. Name a file instead of '-'.")
    # The rows are read more than once, and a pipe cannot be.
    with tempfile.TemporaryDirectory(prefix="gpuimpute-") as folder:
        copy = os.path.join(folder, "input")
        with open(copy, "wb") as spool:
            if url == access.STREAM:
                shutil.copyfileobj(sys.stdin.buffer, spool)
            else:
                with open(url, "rb") as pipe:
                    shutil.copyfileobj(pipe, spool)
        label = "standard input" if url == access.STREAM else url
        yield _open_stored(copy, label, options, expected)


def _open_stored(url: str, label: str, options: ReadOptions, expected: Expected) -> Reader:
    system, path = access.resolve(url)
    reader: Reader
    try:
        # A web server cannot list folders, yet fsspec takes any page for one.
        is_folder = not url.startswith("http") and system.isdir(path)
        if not is_folder:
            with access.open_bytes(url) as file:
                start = file.read(16)
    except access.READ_FAILURES as error:
        raise InputError(f"Cannot read {label}: {access.reason(error)}.") from error
    if not is_folder:
        check_expansion(url, label)
    kind = PARQUET if is_folder else _input_format(url, label, start)
    if options.sheet is not None and kind is not WORKBOOK:
        raise InputError(f"{mention('sheet')} needs a workbook, but {label} is {kind.name}.")
    with stage("read"):
        reader = FolderReader(url) if is_folder else kind.reader(url, label, options, expected)
    for one in (reader, *getattr(reader, "parts", {}).values()):
        one.format = kind
    if options.na and not isinstance(reader, TextReader):
        warn_caller(
            f"{mention('na')} does not apply to {kind.name}. List the codes under missing in "
            f"{mention('rules')}."
        )
    if not reader.n_rows:
        raise InputError(f"{label} has no rows.")
    return reader


def read_table(url: str | os.PathLike[str], options: ReadOptions | None = None) -> pa.Table:
    """Read a whole input into memory, with nulls at the gaps."""
    with open_reader(url, options) as reader:
        return reader.read()


def _input_format(url: str, label: str, start: bytes) -> Format:
    marked = [kind for kind in FORMATS if start.startswith(kind.magic)]
    kind = marked[0] if marked else _by_suffix(url) or CSV
    for magic, foreign in _FOREIGN.items():
        if kind in (CSV, WORKBOOK) and start.startswith(magic):
            raise InputError(f"{label} is {foreign}.")
    return kind


def _by_suffix(url: str) -> Format | None:
    return next((kind for kind in FORMATS if access.suffix(url) in kind.suffixes), None)


def names_a_file(url: str) -> bool:
    """Whether an output is one file, rather than a folder."""
    return access.is_device(url) or _by_suffix(url) is not None


def output_format(url: str, reader: Reader) -> Format:
    """The format that an output's suffix names, or failing that the input's."""
    return _by_suffix(url) or (reader.format if reader.format.writer else PARQUET)


def check_format(url: str, planned: Planned | None = None) -> None:
    """Refuse, before any work is done, an output that its format cannot hold."""
    named = _by_suffix(url)
    packed = named not in (None, CSV, PARQUET) and not url.lower().endswith(access.suffix(url))
    if packed or _UNWRITABLE.fullmatch(access.suffix(url)):
        raise InputError(
            f"Cannot write {url}: name a .csv, .tsv, .csv.gz, .parquet, .xlsx, .dta or .sav file."
        )
    if planned is not None:
        output_format(url, planned.reader).check(planned)


@contextmanager
def open_writer(url: str, reader: Reader, **how: Any) -> Iterator[Write]:
    """Open an output for the chunks of `reader`, in order. It appears only once complete.

    `how` holds further fields of `Writing`.
    """
    kind = output_format(url, reader)
    if isinstance(reader, ExtendedReader):
        reader, how = reader.source, how | {"as_typed": kind is CSV and how.get("as_typed", True)}
    writing = Writing(url, reader, **how)
    assert kind.writer is not None
    with access.atomic_write(url) as file, kind.writer(file, writing) as write:
        if kind.has_value_labels or writing.is_mask:
            yield write
        else:
            yield lambda chunk, table: write(chunk, reader.with_labels(table))
