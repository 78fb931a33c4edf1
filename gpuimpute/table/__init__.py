"""Any container to one encoded matrix with its schema, and back."""

from gpuimpute.table.base import Columns, Table, TableLike
from gpuimpute.table.containers import as_label_table, as_table
from gpuimpute.table.encoding import Novelty, align, encode, novelties
from gpuimpute.table.inference import infer_schema
from gpuimpute.table.limits import MAX_CLASSES, MAX_COLUMNS, MAX_FIT_ROWS, MAX_LEVELS
from gpuimpute.table.restoring import restore
from gpuimpute.table.schema import Column, Schema

__all__ = [
    "MAX_CLASSES",
    "MAX_COLUMNS",
    "MAX_FIT_ROWS",
    "MAX_LEVELS",
    "Column",
    "Columns",
    "Novelty",
    "Schema",
    "Table",
    "TableLike",
    "align",
    "as_label_table",
    "as_table",
    "encode",
    "infer_schema",
    "novelties",
    "restore",
]
