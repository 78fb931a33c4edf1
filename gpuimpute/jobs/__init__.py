"""Tables larger than memory: files in chunks, and Dask."""

from typing import Any


def impute_dask(X: Any, **options: Any) -> Any:
    """Fill a Dask DataFrame, lazily. Takes the options of `gpuimpute.impute`."""
    from gpuimpute.jobs.frames import impute_frame  # Dask is optional

    return impute_frame(X, **options)
