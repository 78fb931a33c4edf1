"""Bytes in and out of paths, fsspec URLs and standard streams; writes are all or nothing."""

import gzip
import io
import lzma
import os
import posixpath
import re
import secrets
import shutil
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from glob import has_magic
from typing import IO, Any, NamedTuple

import fsspec
from fsspec.compression import compr
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_compression

from gpuimpute.errors import GpuImputeError, InputError

STREAM = "-"

# What the standard library's decompressors raise on a damaged file.
READ_FAILURES = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


class _Renaming(NamedTuple):
    """A file's change of name within one fsspec file system."""

    system: Any
    source: str
    target: str


# Inside `appearing_together`, these renamings will give the finished files their names.
_WAITING: ContextVar[list[_Renaming] | None] = ContextVar("waiting", default=None)


def resolve(url: str) -> tuple[Any, str]:
    """Return the fsspec file system that holds `url`, and the path within it."""
    try:
        if "://" not in url:
            return LocalFileSystem(), os.path.abspath(os.path.expanduser(url))
        return fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise InputError(f"Cannot open {url}: {error}") from error


def identity(url: str) -> str:
    """A name that two spellings of the same file share."""
    system, path = resolve(url)
    if isinstance(system, LocalFileSystem):
        return os.path.realpath(path)
    return str(system.unstrip_protocol(path)).rstrip("/")


def version(url: str) -> str:
    """A token that changes when the file does."""
    system, path = resolve(url)
    if isinstance(system, LocalFileSystem):
        status = os.stat(path)
        return f"{status.st_size} {status.st_mtime_ns}"
    return str(system.ukey(path))


def exists(url: str) -> bool:
    system, path = resolve(url)
    return bool(system.exists(path))


def is_device(url: str) -> bool:
    """Whether `url` is a pipe or a device, which can be neither read twice nor replaced."""
    return url == STREAM or (
        os.path.exists(url) and not (os.path.isfile(url) or os.path.isdir(url))
    )


def is_partial(path: str) -> bool:
    """Whether `path` is named like the file of an unfinished `atomic_write`."""
    return re.fullmatch(r"\..+\.[0-9a-f]{8}\.partial", posixpath.basename(path)) is not None


def suffix(url: str) -> str:
    """The file type's suffix in lower case, behind any compression suffix."""
    name = url.lower()
    if infer_compression(name):
        name = posixpath.splitext(name)[0]
    return posixpath.splitext(name)[1]


def numbered(url: str, number: int) -> str:
    """``filled.csv.gz`` as ``filled-1.csv.gz``."""
    url = url.rstrip("/")
    stem = posixpath.splitext(url)[0] if infer_compression(url) else url
    stem = posixpath.splitext(stem)[0]
    return f"{stem}-{number}{url[len(stem) :]}"


def join(url: str, name: str) -> str:
    """The URL of `name` inside the folder `url`."""
    return f"{url.rstrip('/')}/{name}"


def walk(url: str) -> Iterator[str]:
    """The paths of the files below a folder, through links too."""
    system, root = resolve(url)
    if not isinstance(system, LocalFileSystem):
        yield from system.find(root)
        return

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {reason(error)}.")

    seen: dict[str, str] = {}
    for folder, _, names in (
        os.walk(root, onerror=refuse, followlinks=True) if os.path.isdir(root) else ()
    ):
        if (first := seen.setdefault(os.path.realpath(folder), folder)) != folder:
            raise InputError(f"{folder} and {first} are one folder, which would be read twice.")
        yield from (f"{folder}/{name}" for name in names)


def reason(error: BaseException) -> str:
    """The cause of an I/O failure, without Python's error number."""
    if isinstance(error, FileNotFoundError):
        return "no such file or folder"
    return getattr(error, "strerror", None) or str(error)


@contextmanager
def open_bytes(url: str) -> Iterator[IO[bytes]]:
    """Open a file for reading, decompressed as its suffix says."""
    system, path = resolve(url)
    with system.open(path, "rb") as stored, ExitStack() as stack:
        yield stack.enter_context(decompressed(stored, url)) if is_compressed(url) else stored


def is_compressed(url: str) -> bool:
    # The ".gz" in "a.parquet.gz" names the compression inside the file.
    return suffix(url) != ".parquet" and infer_compression(url) is not None


@contextmanager
def decompressed(stored: IO[bytes], url: str) -> Iterator[IO[bytes]]:
    """Wrap a file in the decompression that the suffix of `url` names."""
    codec = infer_compression(url)
    if codec != "zip":
        with compr[codec](stored, mode="rb") as stream:
            yield stream
        return
    with zipfile.ZipFile(stored) as archive:
        names = [n for n in archive.namelist() if not (n.endswith("/") or n.startswith("__MACOSX"))]
        if len(names) != 1:
            raise InputError(f"{url} holds {len(names)} files. Unpack the one to be read.")
        with archive.open(names[0]) as stream:
            yield stream


@contextmanager
def compressed(file: IO[bytes], url: str) -> Iterator[Any]:
    """Wrap an output in the compression that the suffix of `url` names."""
    codec = infer_compression(url)
    if codec is None:
        yield file
    elif codec == "gzip":
        # No name or date in the header, so equal tables give equal files. Level 9, the default,
        # takes several times as long for a few percent.
        with gzip.GzipFile("", "wb", compresslevel=4, fileobj=file, mtime=0) as packed:
            yield packed
    elif codec == "zip":
        member = posixpath.splitext(posixpath.basename(url))[0]
        with (
            zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive,
            archive.open(member, "w", force_zip64=True) as entry,
        ):
            yield entry
    else:
        with compr[codec](file, mode="wb") as stream:
            yield stream


def check_writable(url: str) -> None:
    """Refuse, before any work is done, a local file that could not be written."""
    system, path = resolve(url)
    if is_device(url) or not isinstance(system, LocalFileSystem):
        return
    folder = os.path.dirname(os.path.realpath(path))
    if os.path.isdir(path) or url.endswith("/"):
        raise InputError(f"Cannot write {url}: it is a folder. Name a file in it.")
    if not os.path.isdir(folder):
        raise InputError(f"Cannot write {url}: the folder {folder} does not exist.")
    if not os.access(folder, os.W_OK) or (os.path.exists(path) and not os.access(path, os.W_OK)):
        raise InputError(f"Cannot write {url}: permission denied.")


@contextmanager
def atomic_write(url: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Open a binary file that takes the name `url` only once it is complete.

    Until then it is a hidden file in the same folder, which is removed on failure. ``-`` is
    standard output.
    """
    url = os.fspath(url)
    try:
        if url == STREAM:
            with _standard_output() as stream:
                yield stream
        elif is_device(url):
            with open(url, "wb") as device:
                yield device
        else:
            with _replace(*resolve(url)) as file:
                yield file
    except BrokenPipeError:
        raise  # A reader such as `head` has had enough. The command line then ends quietly.
    except OSError as error:
        raise GpuImputeError(f"Cannot write {url}: {reason(error)}.") from error


@contextmanager
def _standard_output() -> Iterator[IO[bytes]]:
    """Standard output as a buffered binary stream, which is flushed at the end and left open."""
    if isinstance(sys.stdout.buffer, io.RawIOBase):
        # Under PYTHONUNBUFFERED, as in most containers, a write may stop short without an error.
        with open(sys.stdout.fileno(), "wb", closefd=False) as stream:
            yield stream
    else:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()


@contextmanager
def _replace(system: Any, path: str) -> Iterator[IO[bytes]]:
    """Write a hidden file, and rename it to `path` or leave that to `appearing_together`."""
    local = isinstance(system, LocalFileSystem)
    if local:
        path = os.path.realpath(path)
    partial = _partial_name(path)
    try:
        with open(partial, "xb") if local else system.open(partial, "wb") as file:
            if local and os.path.exists(path):
                shutil.copymode(path, partial)
            yield file
            if local:
                file.flush()
                os.fsync(file.fileno())
        if (waiting := _WAITING.get()) is None:
            _rename(system, partial, path)
        else:
            waiting.append(_Renaming(system, partial, path))
    except BaseException:
        with suppress(OSError):
            system.rm_file(partial)
        raise


@contextmanager
def appearing_together() -> Iterator[None]:
    """Hold back the files of `atomic_write`, and give them their names only if all are complete.

    The files that they replace are all set aside first. So even a process that is killed among the
    renamings leaves no mixture of old and new files, and any other failure restores the old ones.
    """
    waiting: list[_Renaming] = []
    done: list[_Renaming] = []
    token = _WAITING.set(waiting)
    try:
        yield
        hiding_old_files = [
            _Renaming(system, path, _partial_name(path))
            for system, _, path in waiting
            if system.exists(path)
        ]
        for renaming in [*hiding_old_files, *waiting]:
            _rename(*renaming)
            done.append(renaming)
    except BaseException:
        for system, source, target in reversed(done):
            _rename(system, target, source)
        for system, partial, _ in waiting:
            with suppress(OSError):
                system.rm_file(partial)
        raise
    finally:
        _WAITING.reset(token)
    for system, _, old_file in hiding_old_files:
        system.rm_file(old_file)


def _partial_name(path: str) -> str:
    """A fresh hidden name in the folder of `path`, which `is_partial` recognises."""
    folder, name = os.path.split(path)
    return f"{folder}/.{name[:60]}.{secrets.token_hex(4)}.partial"


def _rename(system: Any, source: str, target: str) -> None:
    if isinstance(system, LocalFileSystem):
        os.replace(source, target)
    elif has_magic(source):  # fsspec's `mv` would take a name such as a[1].csv for a pattern.
        system.cp_file(source, target)
        system.rm_file(source)
    else:
        system.mv(source, target)
