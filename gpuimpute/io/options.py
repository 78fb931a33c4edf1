"""The settings that say how a CSV file reads."""

import io
from dataclasses import dataclass

from gpuimpute.errors import InputError

# "None", "na" and "Na" are left out: each is a real value in someone's table.
DEFAULT_MARKERS = ("NA", "N/A", "n/a", "NaN", "nan", "null", "NULL", "?", "#N/A", "<NA>", "NaT")


@dataclass(frozen=True)
class ReadOptions:
    """How to read a CSV file. Each field but `unused` is the command's flag of that name."""

    sep: str | None = None
    decimal: str = "."
    thousands: str | None = None
    date_format: str | None = None
    skip_rows: int = 0
    header: bool = True
    encoding: str = "utf-8"
    na: tuple[str, ...] | None = None
    categorical: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()  # columns whose stray words do not matter

    def __post_init__(self) -> None:
        sep, thousands = self.sep, self.thousands
        if sep is not None and (len(sep) != 1 or not sep.isascii() or sep in '"\r\n\0'):
            raise InputError(f"--sep must be one ASCII character, or 'tab'; got {sep!r}.")
        if self.decimal not in (".", ","):
            raise InputError(f"--decimal must be '.' or ','; got {self.decimal!r}.")
        if thousands is not None and (
            len(thousands) != 1 or thousands.isalnum() or thousands == self.decimal
        ):
            raise InputError(
                f"--thousands must be one mark other than --decimal ({self.decimal!r}); "
                f"got {thousands!r}."
            )
        if self.date_format is not None and "%" not in self.date_format:
            raise InputError(
                f"--date-format takes strftime codes, such as %d/%m/%Y; got {self.date_format!r}."
            )
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise InputError(
                f"--encoding {self.encoding!r} is unknown. Try cp1252, latin-1 or utf-16."
            ) from None

    @property
    def markers(self) -> tuple[str, ...]:
        """The cells that are gaps, once spaces are trimmed. An empty cell always is."""
        return ("", *(DEFAULT_MARKERS if self.na is None else (m.strip() for m in self.na)))
