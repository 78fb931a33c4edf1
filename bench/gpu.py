"""Everything that needs a GPU: the tests, compute-sanitizer and the benchmarks.

`python -m bench.gpu OUT` runs it from a bare checkout, in under eight minutes.
"""

from __future__ import annotations

import argparse
import json
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bench import __main__ as harness
from bench import draw
from bench.context import Context, Outcome, Skipped
from gpuimpute.backend import get_backend
from gpuimpute.errors import DeviceError

TIME_LIMIT = 460  # seconds; a case that would start too late is named as skipped
CHECK_LIMIT = 150
KERNEL_TESTS = ("tests/backend/cuda/test_grow.py", "tests/backend/cuda/test_primitives.py")
SANITIZERS = ("memcheck", "racecheck", "synccheck")

ONE_PASS_GPU, ONE_PASS_CPU = "One proximity pass, 1,000,000 x 50", "The same on all CPU cores"
LEAST_SPEEDUP = 15
PASS_STAGES = ("synthetic rows", "grow", "apply", "index", "fill")


@dataclass(frozen=True)
class Case:
    title: str
    function: str
    arguments: dict[str, Any]
    timeout: float
    target: dict[str, float] = field(default_factory=dict)  # upper bounds on the outcome's fields


def cases(context: Context) -> list[Case]:
    """The benchmarks, cheapest first. With `quick` they are small enough for the emulator."""
    quick = context.quick
    n_trees = 2 if quick else 100
    default = {"n_estimators": 2, "max_iter": 1} if quick else {}
    spam = {"path": str(context.path("spam")), "step": 80 if quick else 1}
    folds = {**spam, "n_trees": n_trees, "n_repeats": 1 if quick else 10}

    def table(n_rows: int, n_columns: int = 50) -> dict[str, Any]:
        return {"n_rows": 80 if quick else n_rows, "n_columns": 4 if quick else n_columns}

    def proximity(n_rows: int, n_passes: int, **options: str) -> dict[str, Any]:
        fixed = {"method": "proximity", "n_estimators": n_trees, "max_iter": n_passes}
        fixed["early_stopping"] = False  # Every pass, with every tree.
        whole = {"max_fit_rows": n_rows, "device": "cuda", "forest": "native"}
        return table(n_rows) | fixed | whole | options

    million, fill = 1_000_000, "impute_synthetic"
    return [
        Case(
            "Default method, spam",
            "impute_spam",
            spam | default | {"n_columns": 3 if quick else 57},
            60,
            {"seconds": 1},
        ),
        Case(
            "10 x 10-fold of a 100-tree forest, spam",
            "cross_validate",
            folds | {"model": "ours"},
            40,
            {"seconds": 2},
        ),
        Case(
            "Proximity, 1,000,000 x 50, 100 trees, 4 passes",
            fill,
            proximity(million, 4),
            70,
            {"seconds": 20, "device_bytes": 12e9},
        ),
        Case(ONE_PASS_GPU, fill, proximity(million, 1), 40),
        Case("bandwidth", "bandwidth", table(million) | {"n_trees": 2 if quick else 32}, 40),
        Case(
            "Default method, 1,000,000 x 50",
            fill,
            table(million) | default | {"device": "cuda"},
            110,
            {"seconds": 90},
        ),
        Case(ONE_PASS_CPU, fill, proximity(million, 1, device="cpu"), 120),
        Case(
            "Default method, 5,000,000 x 50",
            fill,
            table(5 * million) | default | {"device": "cuda"},
            210,
            {"seconds": 180},
        ),
        Case("One proximity pass, 20,000 x 50", fill, proximity(20_000, 1), 30),
        Case("The same with cuML's forest", fill, proximity(20_000, 1, forest="cuml"), 40),
        Case(
            "The same as a cuML forest and a dense CuPy matrix",
            "dense_cuml",
            table(20_000) | {"n_trees": n_trees},
            40,
        ),
        Case(
            "10 x 10-fold as a loop of cuML fits", "cross_validate", folds | {"model": "cuml"}, 90
        ),
    ]


def check_commands() -> dict[str, list[str]]:
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--gpu", "-m", "cuda"]
    spread = ["-n", "6"] if find_spec("xdist") else []
    rapids = ["--rapids"] if find_spec("cuml") else []
    doctor = "from gpuimpute.cli import main; main(['doctor', '--device', 'cuda'])"
    commands = {"tests": [*pytest, *spread, *rapids], "doctor": [sys.executable, "-c", doctor]}
    for tool in SANITIZERS:
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        commands[tool] = [
            *sanitizer,
            *pytest,
            "--no-pool",
            *KERNEL_TESTS,
            "-k",
            "not real_tile_size",
        ]
    return commands


def check(context: Context, argv: list[str]) -> Outcome:
    """Run a command. Keep its last line, and all that it printed if it did not pass."""
    if shutil.which(argv[0]) is None:
        return {"status": "skipped", "reason": f"{argv[0]} is not installed"}
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        # Through a file, so that the output outlives a timeout.
        logged = ["sh", "-c", 'exec "$@" >"$0" 2>&1', log.name, *argv]
        outcome = context.command(logged, timeout=CHECK_LIMIT, env={"PYTHONUNBUFFERED": "1"})
        output = log.read()
    summary = " ".join(output.strip().rpartition("\n")[2].strip("= ").split())
    if outcome["status"] == "ok":
        return {"status": "ok", "summary": summary}
    return {**outcome, "reason": f"{outcome['reason']} {summary}", "output": output[-100_000:]}


def run(context: Context) -> dict[str, Any]:
    deadline = time.monotonic() + TIME_LIMIT
    try:
        card = get_backend("cuda").description
    except DeviceError as error:
        raise Skipped(str(error)) from error

    # The checks are not timed, so they share the GPU. They also fill the compilers' caches.
    commands = check_commands()
    context.log(f"{', '.join(commands)} on {card}")
    with ThreadPoolExecutor(len(commands)) as pool:
        started = {name: pool.submit(check, context, argv) for name, argv in commands.items()}
    checks = {name: future.result() for name, future in started.items()}

    results = []
    for case in cases(context):
        timeout = min(case.timeout, round(deadline - time.monotonic()))
        context.log(case.title)
        if timeout < 10:
            outcome = {"status": "skipped", "reason": "the time was up"}
        else:
            name = f"bench.gpu_cases:{case.function}"
            outcome = context.call(name, timeout=timeout, **case.arguments)
        target = {} if context.quick else case.target  # Tiny sizes meet nothing.
        results.append({"title": case.title, "target": target, **outcome})
    return {"card": card, "checks": checks, "cases": results}


def case_row(case: Outcome) -> list[str]:
    if case["status"] != "ok":
        return [case["title"], draw.why(case), *[""] * 4]
    units = {"seconds": draw.seconds, "device_bytes": draw.size}
    verdicts = [
        f"{units[name](limit)}: {'met' if case[name] <= limit else 'missed'}"
        for name, limit in case["target"].items()
    ]
    stages = sorted(case["stages"].items(), key=lambda stage: -stage[1])
    return [
        case["title"],
        draw.seconds(case["seconds"]),
        draw.size(case["device_bytes"]) if case["device_bytes"] else "",
        f"error {case['error']:.3f}" if "error" in case else f"accuracy {case['accuracy']:.1%}",
        "; ".join(verdicts),
        ", ".join(f"{name} {draw.seconds(seconds)}" for name, seconds in stages),
    ]


def _bandwidth_table(case: Outcome) -> str:
    if case["status"] != "ok":
        return f"Not measured: {draw.why(case)}."
    rates = {name: part["bytes"] / part["seconds"] for name, part in case["primitives"].items()}
    rows = [
        [
            name,
            draw.seconds(part["seconds"]),
            f"{rates[name] / 1e9:,.0f}",
            f"{rates[name] / rates['copy']:.1%}",
        ]
        for name, part in case["primitives"].items()
    ]
    return draw.table(["Primitive", "Time", "GB/s", "Share of a copy's"], rows)


def render(result: dict[str, Any], folder: Path) -> str:
    by_title = {case["title"]: case for case in result["cases"]}
    bandwidth = by_title.pop("bandwidth")
    checks = [
        [name, f"passed: {outcome['summary']}" if outcome["status"] == "ok" else draw.why(outcome)]
        for name, outcome in result["checks"].items()
    ]
    header = ["Job", "Time", "Peak GPU memory", "Quality", "Target", "By stage"]
    parts = [
        draw.table([f"Check on {result['card']}", "Outcome"], checks),
        "A fifth of the cells are hidden. Times include the copies to and from the GPU, and follow "
        "a warm-up that compiles the kernels. The error is the mean squared error in the gaps, "
        "over the column's variance.",
        draw.table(header, map(case_row, by_title.values())),
    ]
    gpu, cpu = by_title[ONE_PASS_GPU], by_title[ONE_PASS_CPU]
    if gpu["status"] == cpu["status"] == "ok":
        on_gpu, on_cpu = (sum(case["stages"][name] for name in PASS_STAGES) for case in (gpu, cpu))
        parts.append(
            f"The stages of one proximity pass ({', '.join(PASS_STAGES)}) are "
            f"{on_cpu / on_gpu:.1f} times as fast on the GPU as on all CPU cores; the target is "
            f"{LEAST_SPEEDUP}. For the whole call it is {cpu['seconds'] / gpu['seconds']:.1f}."
        )
    parts += [
        "### Memory bandwidth",
        "The fewest bytes that each primitive can move at 1,000,000 x 50, over its time. "
        "Scattered reads move more than that, so the shares are lower bounds.",
        _bandwidth_table(bandwidth),
    ]
    return "\n\n".join(parts)


def main(argv: list[str] | None = None) -> int:
    """Return 0 only if there is a GPU, its tests passed, and nothing else failed."""
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT", help="folder for the results")
    parser.add_argument("--quick", action="store_true", help="tiny benchmarks")
    args = parser.parse_args(argv)
    try:
        get_backend("cuda")
    except DeviceError as error:
        parser.exit(2, f"error: {error}\n")
    if harness.main(["gpu", "--out", str(args.out), *["--quick"] * args.quick]):
        return 1
    checks = json.loads((args.out / "gpu.json").read_text())["result"]["checks"]
    return int(checks["tests"]["status"] != "ok")


if __name__ == "__main__":
    sys.exit(main())
