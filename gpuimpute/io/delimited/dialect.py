"""The first and last lines of a table of text: its separator, title, header and footer."""

import csv
import re
from collections import Counter
from dataclasses import dataclass, replace

from gpuimpute.errors import InputError
from gpuimpute.settings import mention

SEPARATORS = ",;\t|"
BLANK = " \r\n\x1a"
HEAD_LINES = 40  # The title and the separator are judged from this many lines.
MOST_NOTES = 20  # A footer has at most this many lines.

_CREDIT = re.compile(r'(?i)"?(data )?(sources?|notes?) ?:')
_REMARK = re.compile(r'"?[*#©]|.*[^\W\d]: ')


@dataclass(frozen=True)
class Dialect:
    """How a table lies in its file.

    Attributes
    ----------
    n_above : int
        The lines above the header.
    n_before : int
        The cells that each row has before those of the header. R's row names are one.
    n_after : int
        The cells that each row has after them. There is one if each row ends in a separator.
    """

    sep: str
    n_above: int = 0
    n_before: int = 0
    n_after: int = 0


def find_dialect(head: list[str], sep: str | None, *, titled: bool, label: str) -> Dialect:
    """`head` holds the first lines. Unless `titled`, its first is known to start the table."""
    if told := re.fullmatch(r'"?sep=([^"\w\r\n])"?[,;\t]*\s*', head[0]):  # Excel reads this line.
        rest = _find_header(head[1:], sep or told[1], titled)
        return replace(rest, n_above=rest.n_above + 1)
    lines = [line for line in head if line.strip(BLANK)]
    in_most_lines = [s for s in SEPARATORS if 2 * sum(s in line for line in lines) > len(lines)]
    candidates = [sep] if sep else in_most_lines or [s for s in SEPARATORS if s in head[0]] or [","]

    # The best separator is one under which the least has to be explained away as a title.
    found = [_find_header(head, candidate, titled) for candidate in candidates]
    nearest = min(each.n_above + each.n_before for each in found)
    found = [each for each in found if each.n_above + each.n_before == nearest]
    found = [each for each in found if each.sep in head[each.n_above]] or found[:1]
    if len(found) == 1:
        return found[0]
    sample = "".join(line.rstrip("\r\n") + "\n" for line in head[nearest:] if line in lines)
    accepted = [each for each in found if _sniffer_accepts(sample[:8192], each.sep)]
    if len(accepted) != 1:
        raise InputError(
            f"{label}: the separator could be {' or '.join(repr(each.sep) for each in found)}. "
            f"Name it with {mention('sep')}."
        )
    return accepted[0]


def _sniffer_accepts(sample: str, sep: str) -> bool:
    try:
        return csv.Sniffer().sniff(sample, sep).delimiter == sep
    except csv.Error:
        return False


def _find_header(head: list[str], sep: str, titled: bool) -> Dialect:
    """The header is the first line that is about as full as the rows."""
    reader, starts, rows = csv.reader(head, delimiter=sep), [0], []
    for cells in reader:
        rows.append([cell.strip(BLANK) for cell in cells])
        starts.append(reader.line_num)
    # How far each row reaches, up to its last cell with content.
    extents = [max((k + 1 for k, cell in enumerate(row) if cell), default=0) for row in rows]
    lengths = Counter(len(row) for row in rows[1:] if any(row))
    width = max(lengths, key=lambda n: (lengths[n], n), default=1)
    for k, row in enumerate(rows[:-1] if width > 1 else ()):
        below = [each for each in rows[k + 1 :] if any(each)][: HEAD_LINES - 2]
        is_one_short = len(row) == width - 1 and all(len(each) == width for each in below)
        if any(row) and is_one_short:
            if not any(each[-1] for each in below):
                return Dialect(sep, starts[k], n_after=1)
            has_row_names = len({each[0] for each in below}) == len(below) and any(rows[k + 1])
            if has_row_names and (width > 2 or head[starts[k]].startswith('"')):
                return Dialect(sep, starts[k], n_before=1)
        if not (titled and _is_title(k, row, below, extents, width)):
            return Dialect(sep, starts[k])
    return Dialect(sep)


def _is_title(
    k: int, row: list[str], below: list[list[str]], extents: list[int], width: int
) -> bool:
    """Whether row `k` is a title. `width` is the usual number of cells in a row."""
    if extents[k] <= 1 < max(extents):
        return True
    # A few narrow lines, and then a blank one, are a title.
    paragraph = extents[k : extents.index(0, k)] if 0 in extents[k:] else [width]
    if 2 * max(paragraph, default=0) <= max(extents) and len(paragraph) < len(below):
        return True
    # So is a short line above a full one that has no numbers, and so holds the names.
    full = next((each for each in below if len(each) == width), [])
    return len(row) < width and not any(re.fullmatch(r"[-\d.,]+", cell) for cell in full)


def count_footer_lines(last: list[str], sep: str) -> int:
    """How many of a table's last lines are notes. The lines come without their last separators.

    A note has one cell, or is a credit such as "Source: ONS, 2024". The notes begin at a credit, at
    a remark such as "* estimated", or at a sentence below a blank line.
    """
    first = len(last)
    while first and (_CREDIT.match(last[first - 1]) or _n_cells(last[first - 1], sep) <= 1):
        first -= 1
    # Below rows that start with #1, #2 and #3, a row that has only #4 is no remark.
    rows_look_like_remarks = first and _REMARK.match(last[first - 1].partition(sep)[0])
    for k in range(first, len(last)):
        is_remark = _REMARK.match(last[k]) and not rows_look_like_remarks
        is_set_apart = " " in last[k] and k > 0 and not last[k - 1]
        if _CREDIT.match(last[k]) or is_remark or is_set_apart:
            return len(last) - k
    return 0


def _n_cells(line: str, sep: str) -> int:
    return len(next(csv.reader([line], delimiter=sep)))


def unique_names(cells: list[str]) -> list[str]:
    """Name blank and repeated headings as pandas does."""
    cells = [cell.strip() for cell in cells]
    typed, copies, names = set(cells), Counter[str](), dict[str, None]()
    for position, cell in enumerate(cells):
        name = cell or f"Unnamed: {position}"
        while name in names or (name != cell and name in typed):
            copies[cell] += 1
            name = f"{cell}.{copies[cell]}"
        names[name] = None
    return list(names)
