"""CSV and Parquet files, read and written in chunks so that size does not matter."""

from gpuimpute.io.access import STREAM, atomic_write
from gpuimpute.io.options import ReadOptions
from gpuimpute.io.sources import Source, locate, open_source, read_file

__all__ = ["STREAM", "ReadOptions", "Source", "atomic_write", "locate", "open_source", "read_file"]
