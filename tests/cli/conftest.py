"""Run the command in this process, in an empty folder."""

import io
import json
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from gpuimpute.cli import main

PENGUINS = Path(__file__).parents[2] / "examples" / "penguins.csv"


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def summary(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def column(self, name):
        return next(column for column in self.summary["columns"] if column["name"] == name)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("penguins.csv").write_bytes(PENGUINS.read_bytes())

    def command(line, *more, stdin=b"", status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as stop:
            main([*line.split(), *map(str, more)])
        result = Result(stop.value.code, *capsys.readouterr())
        assert result.status == status, result.err
        return result

    return command
