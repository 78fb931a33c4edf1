"""missForest's errors on the cases of the accuracy suite, kept because they take an hour.

``python -m bench.reference --data DIR [CASE...]`` measures them again.
"""

from __future__ import annotations

import argparse
import json
import os
from pathlib import Path
from typing import Any

from bench import cases, r_peers
from bench.context import Context, attempt

PATH = Path(__file__).with_suffix(".json")


def load() -> dict[str, dict[str, Any]]:
    return json.loads(PATH.read_text())


def measure(context: Context, name: str) -> dict[str, Any]:
    return r_peers.score(context, "missForest", *cases.BY_NAME[name].load(context))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.reference", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help='such as "iris 10%%"')
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument(
        "--missforest-rscript",
        default=os.environ.get("BENCH_MISSFOREST_RSCRIPT", "Rscript"),
        metavar="PATH",
    )
    args = parser.parse_args()
    if unknown := set(args.cases) - set(cases.BY_NAME):
        parser.error(f"no case {sorted(unknown)}; choose from {list(cases.BY_NAME)}")
    context = Context(args.data.resolve(), missforest_rscript=args.missforest_rscript)
    for name in args.cases or cases.BY_NAME:
        outcome = attempt(measure, context, name)
        context.log(f"{name}: {outcome}")
        if outcome["status"] == "ok":
            entry = {key: outcome[key] for key in ("numeric", "categorical", "version")}
            PATH.write_text(json.dumps({**load(), name: entry}, indent=1) + "\n")


if __name__ == "__main__":
    main()
