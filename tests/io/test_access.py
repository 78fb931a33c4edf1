"""Compression, URLs, and writes that are all or nothing."""

import errno
import os
import signal
import subprocess
import sys

import fsspec
import pandas as pd
import pytest

from gpuimpute.errors import GpuImputeError, InputError
from gpuimpute.io.access import atomic_write, numbered
from gpuimpute.io.formats import open_reader, open_writer, read_table

FRAME = pd.DataFrame({"a": [1.5, 2.5], "b": [3, 4]})


def copy(source_url, output_url):
    with open_reader(source_url) as source, open_writer(str(output_url), source) as write:
        for chunk in source.chunks():
            write(chunk, chunk.table)


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zip"])
def test_compressed_files_pass_to_and_from_pandas(tmp_path, suffix):
    FRAME.to_csv(tmp_path / f"in.csv.{suffix}", index=False)
    copy(tmp_path / f"in.csv.{suffix}", tmp_path / f"out.csv.{suffix}")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / f"out.csv.{suffix}"), FRAME)


def test_urls_are_read_and_written(tmp_path):
    root = f"memory://{tmp_path.name}"
    FRAME.to_csv(f"{root}/in.csv", index=False)
    copy(f"{root}/in.csv", f"{root}/out.parquet")
    assert read_table(f"{root}/out.parquet").to_pydict() == FRAME.to_dict("list")
    assert len(fsspec.filesystem("memory").ls(root)) == 2


def test_an_unknown_protocol_and_an_absent_file_are_named(tmp_path):
    with pytest.raises(InputError, match="nosuch"):
        read_table("nosuch://in.csv")
    with pytest.raises(InputError, match=r"absent\.csv: no such file"):
        read_table(tmp_path / "absent.csv")


@pytest.mark.parametrize(
    ("raised", "seen"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), GpuImputeError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_failed_write_leaves_the_earlier_output_and_nothing_else(tmp_path, raised, seen):
    path = tmp_path / "out.csv"
    path.write_text("earlier")
    with pytest.raises(seen), atomic_write(path) as file:
        file.write(b"half")
        raise raised
    assert path.read_text() == "earlier"
    assert os.listdir(tmp_path) == ["out.csv"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_kill_while_writing_leaves_the_earlier_output(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("earlier")
    script = (
        "import os, sys; from gpuimpute.io.access import atomic_write\n"
        "with atomic_write(sys.argv[1]) as f: f.write(b'half'); f.flush(); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
    assert path.read_text() == "earlier"
    assert [name for name in os.listdir(tmp_path) if not name.startswith(".")] == ["out.csv"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs links and modes")
def test_rewriting_keeps_a_link_and_a_private_mode(tmp_path):
    real, link = tmp_path / "real.csv", tmp_path / "link.csv"
    real.touch(mode=0o600)
    link.symlink_to(real)
    with atomic_write(link) as file:
        file.write(b"new")
    assert link.is_symlink()
    assert (real.read_text(), real.stat().st_mode & 0o777) == ("new", 0o600)


def test_numbers_go_before_the_suffixes():
    names = [numbered(url, 2) for url in ("a.b/out.csv.gz", "out.parquet", "a.b/out/")]
    assert names == ["a.b/out-2.csv.gz", "out-2.parquet", "a.b/out-2"]
