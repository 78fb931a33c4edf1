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
    rows, speedups = [], {}
    for table, outcomes in result.items():
        for name, o in outcomes.items():
            if o["status"] != "ok":
                rows.append([table, name, draw.why(o), "", "", ""])
                continue
            wrong = "" if o["categorical"] is None else f"{o['categorical']:.3f}"
            cost = [draw.seconds(o["seconds"]), draw.size(o["peak_bytes"])]
            rows.append([table, f"{name} {o['version']}", *cost, f"{o['numeric']:.3f}", wrong])
        ours, theirs = outcomes["gpuimpute"], outcomes["missForest"]
        if ours["status"] == theirs["status"] == "ok":
            speedups[table] = theirs["seconds"] / ours["seconds"]
    header = ["Table", "Imputer", "Time", "Peak memory", "Numeric error", "Share wrong"]
    parts = [_plot(result, folder), draw.table(header, rows)]
    if speedups:
        each = ", ".join(f"{table} {ratio:.1f}" for table, ratio in speedups.items())
        mean = cases.geometric_mean(list(speedups.values()))
        parts.insert(
            0,
            f"The default is **{mean:.1f} times as fast** as missForest "
            f"in geometric mean ({each}).",
        )
    return "\n\n".join(parts)
