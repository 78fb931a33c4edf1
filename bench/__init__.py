"""Benchmarks: ``python -m bench --help``.

A suite is a module named in ``SUITES`` with two functions:

``run(context) -> dict``
    Measures, and returns plain JSON data.
``render(result, folder) -> str``
    Turns that data alone into Markdown, and saves its plots in ``folder``.
"""

# In the order in which they run.
SUITES = (
    "release",
    "effort",
    "boosting",
    "paper",
    "accuracy",
    "patterns",
    "series",
    "sensors",
    "indicators",
    "peers",
    "rfimpute",
    "forest",
    "scaling",
    "host",
    "jobs",
    "workbooks",
    "findings",
    "check",
    "kohavi",
    "resampling",
    "pooled",
    "draws",
    "draw_costs",
    "coverage",
    "accuracy_intervals",
    "best_splits",
    "kernels",
    "gpu",
)
