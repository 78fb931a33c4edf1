"""Time against error for each method and each effort, over those of the default."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from bench import draw, yardstick
from bench.context import Context

METHODS = ("auto", "columnwise", "proximity")
EFFORTS = ("fast", "balanced", "best")


def run(context: Context) -> dict[str, Any]:
    def measure(**options: str) -> dict[str, Any]:
        context.log(", ".join(options.values()))
        where = {"data": context.data, "quick": context.quick}
        return context.call("bench.yardstick:fill_tables", threads=1, **where, **options)

    result = {
        method: {effort: measure(method=method, effort=effort) for effort in EFFORTS}
        for method in METHODS
    }
    return result | {"rough": {"any": measure(method="rough")}}


def _plot(points: dict[tuple[str, str], yardstick.Ratios], folder: Path) -> str:
    canvas, (axis,) = draw.figure()
    for method, marker in zip(METHODS, "o^s", strict=True):
        own = {effort: point for (name, effort), point in points.items() if name == method}
        times, errors = [p.time for p in own.values()], [p.error for p in own.values()]
        axis.plot(times, errors, marker=marker, label=method)
        if method != "columnwise":  # Its points lie next to those of "auto".
            for effort, point in own.items():
                axis.annotate(effort, point[:2], xytext=(5, 5), textcoords="offset points")
    axis.set(xlabel="Time over the default's", ylabel="Error over the default's")
    axis.margins(0.12)
    draw.log_scale(axis, "x")
    draw.legend(canvas)
    return draw.save(canvas, folder, "effort", "Time against error for each method and effort")


def render(result: dict[str, Any], folder: Path) -> str:
    default, points, rows = result["auto"]["balanced"], {}, []
    if default["status"] != "ok":
        return f"The default: {draw.why(default)}."
    for method, by_effort in result.items():
        for effort, outcome in by_effort.items():
            if outcome["status"] != "ok":
                rows.append([method, effort, draw.why(outcome), "", ""])
                continue
            found = points[method, effort] = yardstick.ratios(outcome, default)
            worst = f"{found.worst_error:.2f} ({found.worst_table})" if outcome != default else ""
            rows.append([method, effort, f"{found.time:.2f}", f"{found.error:.3f}", worst])
    header = ["Method", "Effort", "Time", "Error", "Worst error"]
    return f"{draw.table(header, rows)}\n\n{_plot(points, folder)}"
