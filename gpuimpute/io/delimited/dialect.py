"""The first lines of a CSV file: its separator, where its header is, and the columns' names."""

import csv
import re
from collections import Counter
from dataclasses import dataclass

from gpuimpute.errors import InputError
from gpuimpute.settings import mention

SEPARATORS = ",;\t|"
BLANK = " \r\n\x1a"
HEAD_LINES = 40


@dataclass(frozen=True)
class Dialect:
    sep: str
    n_above: int = 0  # lines above the header
    n_before: int = 0  # cells that each row has before the header's: 1 for R's row names
    n_after: int = 0  # and after them: 1 if each row ends in a separator


def find_dialect(head: list[str], sep: str | None, *, titled: bool, label: str) -> Dialect:
    """`head` holds the first lines. Unless `titled`, its first is known to start the table."""
    if told := re.fullmatch(r'"?sep=([^"\w\r\n])"?[,;\t]*\s*', head[0]):  # Excel's convention
        rest = _lay_out(head[1:], sep or told[1], titled)
        return Dialect(rest.sep, rest.n_above + 1, rest.n_before, rest.n_after)
    lines = [line for line in head if line.strip(BLANK)]
    offered = [s for s in SEPARATORS if 2 * sum(s in line for line in lines) > len(lines)]
    offered = [sep] if sep else offered or [s for s in SEPARATORS if s in head[0]] or [","]
    found = [_lay_out(head, one, titled) for one in offered]
    nearest = min((each.n_above + each.n_before) for each in found)
    found = [each for each in found if each.n_above + each.n_before == nearest]
    found = [each for each in found if each.sep in head[each.n_above]] or found[:1]
    if len(found) > 1:
        sample = "".join(line.rstrip("\r\n") + "\n" for line in head[nearest:] if line in lines)
        fitting = [each for each in found if _sniffer_accepts(sample[:8192], each.sep)]
        if len(fitting) != 1:
            raise InputError(
                f"{label}: the separator could be {' or '.join(repr(d.sep) for d in found)}. "
                f"Name it with {mention('sep')}."
            )
        found = fitting
    return found[0]


def _sniffer_accepts(sample: str, sep: str) -> bool:
    try:
        return csv.Sniffer().sniff(sample, sep).delimiter == sep
    except csv.Error:
        return False


def _lay_out(head: list[str], sep: str, titled: bool) -> Dialect:
    """The header is the first line that is about as full as the rows."""
    reader, starts, rows = csv.reader(head, delimiter=sep), [0], []
    for cells in reader:
        rows.append([cell.strip(BLANK) for cell in cells])
        starts.append(reader.line_num)
    used = [max((k + 1 for k, cell in enumerate(row) if cell), default=0) for row in rows]
    lengths = Counter(len(row) for row, n in zip(rows[1:], used[1:], strict=True) if n)
    width = max(lengths, key=lambda n: (lengths[n], n), default=1)
    for k, row in enumerate(rows[:-1] if width > 1 else ()):
        below = [each for each in rows[k + 1 :] if any(each)][: HEAD_LINES - 2]
        if used[k] and len(row) == width - 1 and all(len(each) == width for each in below):
            if not any(each[-1] for each in below):
                return Dialect(sep, starts[k], n_after=1)
            distinct = len({each[0] for each in below}) == len(below)
            if distinct and used[k + 1] and (width > 2 or head[starts[k]].startswith('"')):
                return Dialect(sep, starts[k], n_before=1)
        block = used[k : used.index(0, k)] if 0 in used[k:] else [width]
        set_apart = 2 * max(block, default=0) <= max(used) and len(block) < len(below)
        full = next((each for each in below if len(each) == width), [])
        above_names = len(row) < width and not any(re.fullmatch(r"[-\d.,]+", cell) for cell in full)
        is_title = set_apart or above_names or (used[k] <= 1 < max(used))
        if not (titled and is_title):
            return Dialect(sep, starts[k])
    return Dialect(sep)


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
