"""The labelled formats. A file that stays in its format is patched. Any other is built anew."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, TypeGuard

import numpy as np
import pyarrow as pa

from gpuimpute.errors import InputError
from gpuimpute.io.base import Format, Planned, Reader, Write, Writing, changed_rows
from gpuimpute.io.labelled import reader as programs
from gpuimpute.io.labelled.fresh import FreshFile, check_column
from gpuimpute.io.labelled.reader import LabelledReader, Program
from gpuimpute.io.labelled.spss import SpssFile
from gpuimpute.io.labelled.stata import OLDEST_VERSION, StataFile, version_of
from gpuimpute.progress import warn_caller
from gpuimpute.settings import mention

_LONGEST_NAMES = {"Stata": 32, "SPSS": 64}


def _is_own_format(reader: Reader, program: Program) -> TypeGuard[LabelledReader]:
    return isinstance(reader, LabelledReader) and reader.program is program


def _take_apart(reader: LabelledReader) -> StataFile | SpssFile:
    given = None if reader.options.encoding == "utf-8" else reader.options.encoding
    if reader.program is programs.SPSS:
        encoding = given or reader.meta.file_encoding or "utf-8"
        return SpssFile(reader.content, reader.n_rows, encoding)
    if version_of(reader.content) < OLDEST_VERSION:
        raise OverflowError("it is older than Stata 7")
    return StataFile.parse(reader.content, reader.table.shape, given or "cp1252")


def _patch(reader: LabelledReader, filled: pa.Table) -> bytes:
    file, names = _take_apart(reader), reader.schema.names
    for position, name in enumerate(names):
        rows = changed_rows(reader.table[position], filled[position])
        if len(rows):
            values = reader.to_stored(name, filled[position].take(rows))
            file.fill(position, rows, values.to_numpy())
    if added := filled.column_names[len(names) :]:
        file.add_flags({name: np.asarray(filled[name]) for name in added})
    return file.to_bytes()


def _to_bytes(program: Program, table: pa.Table, writing: Writing) -> bytes:
    reader = writing.reader
    if writing.as_typed and _is_own_format(reader, program):
        try:
            return _patch(reader, table)
        except (OverflowError, UnicodeEncodeError) as error:
            warn_caller(
                f"{reader.label} cannot take the fills in place, because {error}. {writing.url} "
                "is written anew, with the same values and labels but in other storage types."
            )
    has_labels = isinstance(reader, LabelledReader) and not writing.is_mask
    return FreshFile(program, table, reader if has_labels else None).to_bytes()  # type: ignore[arg-type]


@contextmanager
def _write(program: Program, file: IO[bytes], writing: Writing) -> Iterator[Write]:
    tables: list[pa.Table] = []
    yield lambda _, table: tables.append(table)
    file.write(_to_bytes(program, pa.concat_tables(tables, promote_options="permissive"), writing))


def _check(program: Program, planned: Planned) -> None:
    reader, limit = planned.reader, _LONGEST_NAMES[program.name]
    for name in planned.added():
        if len(name) > limit:
            raise InputError(
                f"{program.name} cannot hold the name {name!r}, which has over {limit} characters. "
                f"Write the flags with {mention('mask')} in place of {mention('indicators')}."
            )
    if planned.is_patch and _is_own_format(reader, program):
        return
    # pyreadstat knows which names are allowed, so it is asked to write them.
    FreshFile(program, pa.table({name: [0] for name in reader.schema.names}), None).to_bytes()
    for chunk in () if planned.is_mask else reader.chunks():
        for name, column in zip(reader.schema.names, chunk.table.columns, strict=True):
            check_column(program, name, column)


def _writable(
    program: Program, suffixes: tuple[str, ...], magic: tuple[bytes, ...], renamed: dict[str, str]
) -> Format:
    read, write, check = (partial(step, program) for step in (LabelledReader, _write, _check))
    return Format(program.name, suffixes, magic, read, write, check, renamed, has_value_labels=True)  # type: ignore[arg-type]


# Stacked draws get the names that Stata's `mi import ice` and SPSS's pooling look for.
STATA = _writable(programs.STATA, (".dta",), (b"<stata_dta>",), {".imp": "_mj", ".id": "_mi"})
SPSS = _writable(
    programs.SPSS, (".sav", ".zsav"), (b"$FL2@", b"$FL3@"), {".imp": "Imputation_", ".id": "Case_"}
)
_SAS_MAGIC = bytes(12) + b"\xc2\xea\x81\x60"
SAS = Format("SAS", (".sas7bdat",), (_SAS_MAGIC,), partial(LabelledReader, programs.SAS), None)
SAS_TRANSPORT = Format(
    "SAS", (".xpt",), (b"HEADER RECORD***",), partial(LabelledReader, programs.SAS_TRANSPORT), None
)
