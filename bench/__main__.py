"""Run benchmark suites, or redraw their tables and plots from saved results."""

from __future__ import annotations

import argparse
import importlib
import json
import os
import sys
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from bench import SUITES, machine, page
from bench.context import ROOT, Context, attempt

RESULTS = ROOT / "bench" / "results"
QUICK_RESULTS = ROOT / "build" / "bench-quick"


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"any of {', '.join(SUITES)} (default: all); or render, which measures nothing",
    )
    add(
        "--data",
        type=Path,
        default=os.environ.get("BENCH_DATA", ROOT / "examples"),
        metavar="DIR",
        help="folder of NAME.csv.gz tables (BENCH_DATA; default: examples/)",
    )
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help="folder for the JSON, benchmarks.md and img/ (default: bench/results/ and docs/)",
    )
    add("--quick", action="store_true", help="tiny sizes, to see that a suite works")
    add(
        "--rscript",
        default=os.environ.get("BENCH_RSCRIPT", "Rscript"),
        metavar="PATH",
        help="Rscript with randomForest, impute and mice (BENCH_RSCRIPT)",
    )
    add(
        "--missforest-rscript",
        default=os.environ.get("BENCH_MISSFOREST_RSCRIPT"),
        metavar="PATH",
        help="Rscript with missForest (BENCH_MISSFOREST_RSCRIPT; default: --rscript)",
    )
    add(
        "--peer-python",
        default=os.environ.get("BENCH_PEER_PYTHON", sys.executable),
        metavar="PATH",
        help="Python with miceforest and RFX-Fuse (BENCH_PEER_PYTHON; default: this one)",
    )
    add(
        "--peer-timeout",
        type=float,
        default=os.environ.get("BENCH_PEER_TIMEOUT", Context.peer_timeout),
        metavar="SECONDS",
        help="limit on one run of a Python peer (BENCH_PEER_TIMEOUT; default: %(default)s)",
    )
    args = parser.parse_args(argv)
    if unknown := set(args.suites) - {*SUITES, "render"}:
        parser.error(f"no suite {', '.join(sorted(unknown))}; choose from {', '.join(SUITES)}")
    if not args.data.is_dir():
        parser.error(f"--data {args.data} is not a folder")
    return args


def measure(name: str, context: Context) -> dict[str, Any]:
    """Run one suite; return its result with the hardware and versions that produced it."""
    start = time.perf_counter()
    outcome = attempt(lambda: {"result": importlib.import_module(f"bench.{name}").run(context)})
    return {
        "suite": name,
        "quick": context.quick,
        "date": datetime.now(UTC).date().isoformat(),
        "seconds": round(time.perf_counter() - start, 1),
        "hardware": machine.hardware(),
        "versions": machine.versions(),
        **outcome,
    }


def save(record: dict[str, Any], folder: Path) -> Path:
    # A suite that could not run must not replace the results of one that did.
    suffix = ".json" if record["status"] == "ok" else f".{record['status']}"
    path = folder / (record["suite"] + suffix)
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(record, indent=1, default=lambda value: value.tolist()) + "\n")
    return path


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    out = (args.out or (QUICK_RESULTS if args.quick else RESULTS)).resolve()
    docs = ROOT / "docs" if out == RESULTS else out
    only_render = "render" in args.suites
    failed = []
    for name in [name for name in args.suites if name != "render"] or SUITES:
        path = out / f"{name}.json"
        if not only_render:
            print(f"== {name}", file=sys.stderr, flush=True)
            context = Context(
                data=args.data.resolve(),
                quick=args.quick,
                rscript=args.rscript,
                missforest_rscript=args.missforest_rscript or args.rscript,
                peer_python=args.peer_python,
                peer_timeout=args.peer_timeout,
            )
            record = measure(name, context)
            path = save(record, out)
            if record["status"] != "ok":
                print(f"{name}: {record['status']}: {record['reason']}", file=sys.stderr)
            if record["status"] == "failed" or '"status": "failed"' in path.read_text():
                failed.append(name)
        if path.suffix == ".json" and path.exists():
            drawn = attempt(page.update, path, docs)
            print(drawn.get("text", ""), flush=True)
            if drawn["status"] != "ok":
                failed.append(f"{name} (render)")
    if failed:
        print(f"failures in: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
