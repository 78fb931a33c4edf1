"""An .xlsx file as the zip archive of XML parts that it is (Office Open XML, ECMA-376).

A part that must change is edited as bytes. Parsing and writing it again would rename its namespace
prefixes, which Excel relies on. Every other part is copied as it is.
"""

from __future__ import annotations

import io
import posixpath
import re
import zipfile
from collections.abc import Iterable, Mapping
from functools import cache
from typing import IO
from urllib.parse import unquote
from xml.etree import ElementTree

from gpuimpute.errors import InputError
from gpuimpute.io.limits import MAX_EXPANSION, most_unpacked

CONTENT_TYPES = "[Content_Types].xml"
PLAIN_TYPE = b"application/vnd.openxmlformats-officedocument.spreadsheetml.sheet.main+xml"
MACRO_TYPE = b"application/vnd.ms-excel.sheet.macroEnabled.main+xml"
# Any element may have a namespace prefix, as in <x:c>.
PREFIX = rb"(?:\w+:)?"
_COMPRESSION_LEVEL = 3  # The default, 6, takes twice as long for a tenth less size.

# New content by the path of its part. None removes the part.
Changes = dict[str, bytes | None]


def open_archive(content: bytes, label: str) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(io.BytesIO(content))
    if sum(part.file_size for part in archive.infolist()) > most_unpacked(len(content)):
        raise InputError(
            f"{label} expands to over {MAX_EXPANSION} times its size, which is the limit. If it "
            "really is a table, save it as CSV."
        )
    return archive


class Package:
    """The parts of a workbook.

    Attributes
    ----------
    sheets : dict
        The path of each worksheet, by its name. Sheets that are only a chart are left out.
    visible : list of str
        The names of those that are not hidden.
    is_1904 : bool
        Dates count from 1904, as in old workbooks from a Mac.
    """

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self.archive = archive
        self._paths = {path.lower(): path for path in archive.namelist()}  # Case does not matter.
        self.workbook_path = self._related("", "officeDocument")[0]
        workbook = ElementTree.fromstring(self.read(self.workbook_path))
        paths = self._relationships(self.workbook_path, "worksheet")
        self.sheets, self.visible = dict[str, str](), list[str]()
        for sheet in workbook.iterfind("{*}sheets/{*}sheet"):
            key = next(value for name, value in sheet.items() if name.endswith("}id"))
            if key in paths:
                self.sheets[sheet.attrib["name"]] = paths[key]
                if sheet.get("state", "visible") == "visible":
                    self.visible.append(sheet.attrib["name"])
        settings = workbook.iterfind("{*}workbookPr")
        self.is_1904 = any(each.get("date1904") in ("1", "true") for each in settings)
        self.styles_path = next(iter(self._related(self.workbook_path, "styles")), None)

    def read(self, path: str) -> bytes:
        return self.archive.read(path)

    def _relationships(self, source: str, kind: str) -> dict[str, str]:
        """The parts of one kind that a part points to, by the id under which it does."""
        found = {}
        for link in ElementTree.fromstring(self.read(self._links_of(source))):
            if link.attrib["Type"].endswith(f"/{kind}"):
                target = posixpath.join("/", posixpath.dirname(source), link.attrib["Target"])
                path = unquote(posixpath.normpath(target)).lstrip("/").lower()
                if path in self._paths:
                    found[link.attrib["Id"]] = self._paths[path]
        return found

    def _related(self, source: str, kind: str) -> list[str]:
        return list(self._relationships(source, kind).values())

    def _links_of(self, source: str) -> str:
        folder, name = posixpath.split(source)
        return self._paths[posixpath.join(folder, "_rels", f"{name}.rels").lower()]

    def with_only(self, sheet_path: str, sheet: bytes) -> IO[bytes]:
        """A workbook to read: one sheet with the given content, and the parts that it needs."""
        needed = [CONTENT_TYPES, self._links_of(""), self.workbook_path]
        needed.append(self._links_of(self.workbook_path))
        for kind in ("styles", "sharedStrings"):
            needed += self._related(self.workbook_path, kind)
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as copy:
            for path in needed:
                copy.writestr(path, self.read(path))
            copy.writestr(sheet_path, sheet)
        buffer.seek(0)
        return buffer

    def has_formulas(self) -> bool:
        formula = re.compile(rb"[<:]f[\s>]")
        return any(formula.search(self.read(path)) for path in self.sheets.values())

    def recalculating(self) -> Changes:
        """The change that has a spreadsheet work out every formula when it opens the file."""
        xml = self.read(self.workbook_path)
        if found := re.search(rb"<%bcalcPr\b[^>]*>" % PREFIX, xml):
            tag = with_attribute(found[0], b"fullCalcOnLoad", b"1")
            return {self.workbook_path: xml[: found.start()] + tag + xml[found.end() :]}
        # The schema fixes the order of the elements.
        before = rb"</(%b)(?:sheets|functionGroups|externalReferences|definedNames)>" % PREFIX
        *_, last = re.finditer(before + rb"|<(%b)definedNames\s*/>" % PREFIX, xml)
        tag = b'<%bcalcPr fullCalcOnLoad="1"/>' % (last[1] or last[2] or b"")
        return {self.workbook_path: xml[: last.end()] + tag + xml[last.end() :]}

    def retyped(self, with_macros: bool) -> Changes:
        """Excel opens a workbook only if its type suits its suffix, .xlsx or .xlsm."""
        types = self.read(CONTENT_TYPES)
        if (MACRO_TYPE in types) == with_macros:
            return {}
        if with_macros:
            return {CONTENT_TYPES: types.replace(PLAIN_TYPE, MACRO_TYPE)}
        mention = re.compile(rb"<[^<>]*vbaProject[^<>]*/>")
        links = self._links_of(self.workbook_path)
        changes: Changes = {path: None for path in self._paths.values() if "vbaProject" in path}
        changes[CONTENT_TYPES] = mention.sub(b"", types.replace(MACRO_TYPE, PLAIN_TYPE))
        return changes | {links: mention.sub(b"", self.read(links))}

    def save(self, file: IO[bytes], changes: Mapping[str, bytes | None]) -> None:
        parts = (
            (path, changes[path] if path in changes else self.read(path))
            for path in dict.fromkeys(self.archive.namelist())
        )
        save_parts(file, parts)


def save_parts(file: IO[bytes], parts: Iterable[tuple[str, bytes | None]]) -> None:
    """Write an archive. Its parts carry no date, so that equal tables give equal files."""
    buffer = io.BytesIO()  # A zip archive needs a file that can seek.
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, content in parts:
            if content is not None:
                entry = zipfile.ZipInfo(path)
                archive.writestr(entry, content, zipfile.ZIP_DEFLATED, _COMPRESSION_LEVEL)
    file.write(buffer.getbuffer())


@cache
def _attribute_pattern(name: bytes) -> re.Pattern[bytes]:
    return re.compile(rb"""[^>]*?\s%b\s*=\s*["']([^"']*)""" % name)


def attribute(tag: bytes, name: bytes) -> bytes | None:
    """The value of an attribute of the element that `tag` starts with."""
    found = _attribute_pattern(name).match(tag)
    return found[1] if found else None


def with_attribute(tag: bytes, name: bytes, value: bytes) -> bytes:
    """An element in which one attribute has been set or added."""
    if found := _attribute_pattern(name).match(tag):
        return tag[: found.start(1)] + value + tag[found.end(1) :]
    return re.sub(rb"\s*(/?>)", rb' %b="%b"\1' % (name, value), tag, count=1)
