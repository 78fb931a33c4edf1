"""The settings that say how a file reads. The help page loads this module: keep it light."""

import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated

from gpuimpute.errors import InputError
from gpuimpute.settings import Setting, mention

# "None", "na" and "Na" are left out: each is a real value in someone's table.
DEFAULT_MARKERS = ("NA", "N/A", "n/a", "NaN", "nan", "null", "NULL", "?", "#N/A", "<NA>", "NaT")
_NUMBER = r"\s*[-+]?[\d.]+([eE][-+]?\d+)?\s*"


@dataclass(frozen=True)
class ReadOptions:
    """How to read a file. Each field with a `Setting` is a flag of every command that reads."""

    sep: Annotated[
        str | None, Setting("CHAR", "The CSV separator, or 'tab'. By default , ; tab or |.")
    ] = None
    decimal: Annotated[str | None, Setting("CHAR", "The decimal mark, if it is in doubt.")] = None
    thousands: Annotated[
        str | None, Setting("CHAR", "The mark that groups digits, if it is in doubt.")
    ] = None
    date_format: Annotated[
        str | None, Setting("FORMAT", "How dates are written, if that is in doubt, as in %d/%m/%Y.")
    ] = None
    skip_rows: Annotated[int, Setting("N", "The number of rows above the header.", least=0)] = 0
    header: Annotated[bool, Setting(None, "There is no header. Call the columns V1, V2, ...")] = (
        True
    )
    header_rows: Annotated[
        int,
        Setting(
            "N", "Rows in the header. Those below the names, such as units, are copied.", least=1
        ),
    ] = 1
    encoding: Annotated[str, Setting("NAME", "The text encoding, such as cp1252.")] = "utf-8"
    na: Annotated[
        list[str] | None,
        Setting(
            "TEXT",
            "What marks a gap besides an empty cell; repeat for several. "
            "Replaces NA, N/A, NaN, null, ?, #N/A and the like.",
        ),
    ] = None
    sheet: Annotated[
        str | None, Setting("NAME", "The sheet of a workbook. By default the first with data.")
    ] = None
    # The fields below are not flags. A command sets them from its other flags, or from the rules.
    categorical: Sequence[str] = ()
    unused: Sequence[str] = ()  # Stray words do not matter in these columns.
    lenient: bool = False  # Stray words do not matter in any column.
    most_rows: int | None = None  # A CSV file is read little further than this.
    texts: Sequence[str] = ()  # These columns are read as they are typed.
    # In each of the next four, "*" stands for every column.
    own_markers: Mapping[str, Sequence[str]] = field(default_factory=dict)
    own_kept: Mapping[str, Sequence[str]] = field(default_factory=dict)  # The `keep` codes.
    as_codes: Sequence[str] = ()  # These are read as their codes, and not as their value labels.
    quantities: Sequence[str] = ()  # These are numbers, whatever value labels they have.

    def __post_init__(self) -> None:
        if self.sep in ("tab", "\\t"):
            object.__setattr__(self, "sep", "\t")
        sep, thousands = self.sep, self.thousands
        if sep is not None and (len(sep) != 1 or not sep.isascii() or sep in '"\r\n\0'):
            raise InputError(
                f"{mention('sep')} must be one ASCII character, or 'tab'; got {sep!r}."
            )
        if self.decimal not in (None, ".", ","):
            raise InputError(f"{mention('decimal')} must be '.' or ','; got {self.decimal!r}.")
        if thousands is not None and (
            len(thousands) != 1 or thousands.isalnum() or thousands == self.decimal
        ):
            raise InputError(
                f"{mention('thousands')} must be one mark other than {mention('decimal')} "
                f"({self.decimal!r}); got {thousands!r}."
            )
        if self.date_format is not None and "%" not in self.date_format:
            raise InputError(
                f"{mention('date_format')} takes strftime codes, such as %d/%m/%Y; "
                f"got {self.date_format!r}."
            )
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise InputError(
                f"{mention('encoding')} {self.encoding!r} is unknown. "
                "Try cp1252, latin-1 or utf-16."
            ) from None

    def markers(self, column: str | None = None) -> tuple[str, ...]:
        """The cells that are gaps, once spaces are trimmed. An empty cell always is."""
        listed = self.listed(column)
        return ("", *(DEFAULT_MARKERS if listed is None else (each.strip() for each in listed)))

    def listed(self, column: str | None) -> Sequence[str] | None:
        """The markers that the user gave for a column."""
        if column is None:
            return self.na
        return self.own_markers.get(column, self.own_markers.get("*", self.na))

    def kept(self, column: str) -> Sequence[str]:
        """The codes of a column that are neither gaps nor quantities."""
        return self.own_kept.get(column, self.own_kept.get("*", ()))

    def kept_words(self, column: str) -> tuple[str, ...]:
        """Those of its kept codes that are not numbers."""
        return tuple(code.strip() for code in self.kept(column) if not re.fullmatch(_NUMBER, code))

    @property
    def decimal_mark(self) -> str | None:
        """The decimal mark, if the options settle it."""
        return self.decimal or {".": ",", ",": "."}.get(self.thousands or "")
