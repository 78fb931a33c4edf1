"""The result of `inspect`: its findings as a table, as rules, and as a TOML file to edit."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import pandas as pd

from gpuimpute.display import html_summary
from gpuimpute.inspection.finding import DOUBTFUL, Finding, toml_lines, toml_value

_MOST_SHOWN = 10  # findings in the `repr`, which should fit on a screen


@dataclass(frozen=True, repr=False)
class Inspection:
    """What `inspect` returns.

    Attributes
    ----------
    findings : DataFrame
        A row for each finding, with its `kind`, `message` and `rule`. `columns` lists all the
        columns that it holds for, and `column` is the first of them.
    rules : dict
        The rules of the findings that are not doubtful, for ``rules=``. Read them before use.
    n_rows : int
        The number of rows that were looked at.
    """

    found: tuple[Finding, ...]
    n_rows: int

    @property
    def findings(self) -> pd.DataFrame:
        rows = [finding.as_dict() for finding in self.found]
        return pd.DataFrame(rows, columns=["column", "kind", "message", "rule", "columns"])

    @property
    def rules(self) -> dict[Any, dict[str, Any]]:
        rules: dict[Any, dict[str, Any]] = {}
        for finding in self.found:
            if finding.rule and finding.kind not in DOUBTFUL:
                for name in finding.columns:
                    rules.setdefault(name, {}).update(finding.rule)
        return rules

    def to_toml(self) -> str:
        """The rules as a file to edit, each below its evidence. Doubtful ones are commented out."""
        sections: dict[Any, list[str]] = {}
        for finding in self.found:
            prefix = "# " if finding.kind in DOUBTFUL else ""
            keys = [prefix + line for line in toml_lines(finding.rule)]
            sections.setdefault(finding.column, []).extend([_comment(finding.message), *keys])
            reference = _comment(f"As for {finding.column!r} ({finding.kind}).")
            for name in finding.others:
                sections.setdefault(name, []).extend([reference, *keys])
        lines = [
            "# Drafted by gpuimpute inspect. Keep the rules that are true, and delete the rest."
        ]
        for name, section in sections.items():
            lines += ["", f"[{_toml_key(name)}]", *section]
        return "\n".join(lines) + "\n"

    def _title(self) -> str:
        if not self.found:
            return f"Nothing odd was found in {self.n_rows:,} rows."
        noun = "finding" if len(self.found) == 1 else "findings"
        return f"{len(self.found):,} {noun} in {self.n_rows:,} rows."

    def __repr__(self) -> str:
        lines = [self._title(), *map(str, self.found[:_MOST_SHOWN])]
        if len(self.found) > _MOST_SHOWN:
            lines.append(f"And {len(self.found) - _MOST_SHOWN:,} more, in .findings.")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        table = self.findings.drop(columns="columns")
        table["rule"] = [", ".join(toml_lines(finding.rule)) for finding in self.found]
        return html_summary(self._title(), table)


def _comment(text: str) -> str:
    """A TOML comment. Escapes keep a line break in a column's name from ending it."""
    return f"# {toml_value(text)[1:-1]}"


def _toml_key(name: Any) -> str:
    is_bare = re.fullmatch(r"[\w-]+", str(name), re.ASCII)
    return str(name) if is_bare else toml_value(str(name))
