"""Write a suite's Markdown between its two markers in benchmarks.md."""

from __future__ import annotations

import importlib
import json
from pathlib import Path
from typing import Any


def update(results: Path, docs: Path) -> dict[str, str]:
    """Redraw one suite from its JSON file. A page without its markers gains a section."""
    record = json.loads(results.read_text())
    name = record["suite"]
    (docs / "img").mkdir(parents=True, exist_ok=True)
    body = importlib.import_module(f"bench.{name}").render(record["result"], docs / "img")
    text = f"{body.strip()}\n\n{_provenance(record)}"

    path = docs / "benchmarks.md"
    old = path.read_text(encoding="utf-8") if path.exists() else "# Benchmarks\n"
    begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
    if begin not in old:
        old += f"\n## {name}\n\n{begin}\n{end}\n"
    before, after = old[: old.index(begin)], old[old.index(end) :]
    path.write_text(f"{before}{begin}\n{text}\n{after}", encoding="utf-8")
    return {"text": text}


def _provenance(record: dict[str, Any]) -> str:
    hardware = record["hardware"]
    parts = [
        f"{hardware['cpu']}, {hardware['cores']} cores, {hardware['memory_bytes'] / 1e9:.0f} GB",
        *hardware["gpus"],
        ", ".join(f"{name} {version}" for name, version in record["versions"].items()),
    ]
    command = f"python -m bench {record['suite']}{' --quick' if record['quick'] else ''}"
    return f"<sub>`{command}`, {record['date']}. {'; '.join(parts)}.</sub>"
