"""Error against time for the default imputer and its peers, on one thread each."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from bench import cases, draw, python_peers, r_peers
from bench.context import Context, Outcome, attempt

TABLES = ("vehicle", "credit", "spam", "diamonds")
NAMES = (*python_peers.IMPUTERS, "missForest")
MARKERS = "*Pv^<>s"


def measure(context: Context, case: cases.Case, name: str) -> Outcome:
    if name == "missForest":
        return r_peers.score(context, name, *case.load(context))
    distribution = python_peers.IMPUTERS[name][0]
    own = distribution in ("gpuimpute", "scikit-learn")
    return context.call(
        "bench.python_peers:score",
        threads=1,
        timeout=600 if distribution == "gpuimpute" else context.peer_timeout,
        python=sys.executable if own else context.peer_python,
        imputer=name,
        case=case.name,
        data=context.data,
        quick=context.quick,
    )


def run(context: Context) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for case in cases.MAIN:
        if case.table in (TABLES[:2] if context.quick else TABLES):
            result[case.table] = {}
            for name in NAMES:
                context.log(f"{case.table}: {name}")
                result[case.table][name] = attempt(measure, context, case, name)
    return result


def _plot(result: dict[str, Any], folder: Path) -> str:
    canvas, axes = draw.figure((len(result) + 1) // 2, 2)
    for axis, (table, outcomes) in zip(axes, result.items(), strict=False):
        for index, name in enumerate(NAMES):
            if (outcome := outcomes[name])["status"] == "ok":
                style = {"color": f"C{index}", "markersize": 15 if index == 0 else 8, "label": name}
                axis.plot(outcome["seconds"], outcome["numeric"], MARKERS[index], **style)
        late = [name for name in NAMES if outcomes[name]["status"] == "timeout"]
        note = f"\nover the time limit: {', '.join(late)}" if late else ""
        axis.set(title=table, ylabel="Numeric error", xlabel=f"Seconds on one thread{note}")
        axis.xaxis.label.set_fontsize(9)
        axis.margins(0.12)
        draw.log_scale(axis, "x")
    draw.legend(canvas)
    return draw.save(canvas, folder, "peers", "Error against time; lower left is better")


def render(result: dict[str, Any], folder: Path) -> str:
    def cell(o: Outcome) -> str:
        if o["status"] != "ok":
            return draw.why(o)
        wrong = "" if o["categorical"] is None else f", {o['categorical']:.1%}"
        return (
            f"{draw.seconds(o['seconds'])}, {draw.size(o['peak_bytes'])}; {o['numeric']:.3f}{wrong}"
        )

    rows, speedups = [], {}
    for name in NAMES:
        outcomes = [row[name] for row in result.values()]
        version = next((o["version"] for o in outcomes if "version" in o), "")
        rows.append([f"{name} {version}", *map(cell, outcomes)])
    for table, row in result.items():
        ours, theirs = row["gpuimpute"], row["missForest"]
        if ours["status"] == theirs["status"] == "ok":
            speedups[table] = theirs["seconds"] / ours["seconds"]
    header = ["Time, peak memory; numeric error, share wrong", *result]
    parts = [draw.table(header, rows), _plot(result, folder)]
    if speedups:
        each = ", ".join(f"{table} {ratio:.1f}" for table, ratio in speedups.items())
        mean = cases.geometric_mean(list(speedups.values()))
        parts.insert(
            0,
            f"The default is **{mean:.1f} times as fast** as missForest "
            f"in geometric mean ({each}).",
        )
    return "\n\n".join(parts)
