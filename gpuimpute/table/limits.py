"""The largest tables that are accepted. Past a limit, the refusal comes before any work."""

from gpuimpute.errors import InputError

MAX_FIT_ROWS = 2**25
MAX_COLUMNS = 2**15 - 1
MAX_LEVELS = 2**20
MAX_CLASSES = 256


def check_limit(count: int, limit: int, what: str, way_out: str) -> None:
    """Refuse ``count`` above ``limit``; ``what`` is a phrase with ``{}`` for the count."""
    if count > limit:
        found = f"{count:,}".join(what.rsplit("{}", 1))
        raise InputError(f"{found}, and the limit is {limit:,}; {way_out}")
