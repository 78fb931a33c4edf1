"""Sensor data: a published benchmark, outages in networks of stations, and very long panels."""

from __future__ import annotations

import shutil
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd

from bench import cases, draw
from bench.context import Context, Outcome, Skipped, attempt
from bench.series import interpolated

OPTIONS: dict[str, Any] = {"random_state": 0, "device": "cpu", "n_jobs": 1}

WINDOW, RUN = 48, 36  # hours, as in TSI-Bench
# Each mask has its share of the cells and the length of its runs. Last comes the least mean
# absolute error of any model of TSI-Bench, from the result files of WenjieDu/Awesome_Imputation.
MASKS = {
    "10% of the cells": (0.1, 1, 0.144),
    "50% of the cells": (0.5, 1, 0.223),
    "90% of the cells": (0.9, 1, 0.507),
    f"50%, in runs of {RUN} hours": (0.5, RUN, 0.558),
}


def hide_in_windows(share: float, run: int, n_windows: int, n_columns: int) -> np.ndarray:
    """Hide single cells, or one run in some windows of each column."""
    random = np.random.default_rng(1)
    if run == 1:
        return random.random((n_windows * WINDOW, n_columns)) < share
    hidden, n_pairs = np.zeros((n_windows, WINDOW, n_columns), bool), n_windows * n_columns
    for pair in random.choice(n_pairs, int(np.ceil(share * WINDOW / run * n_pairs)), replace=False):
        start = random.integers(WINDOW - run + 1)
        hidden[pair // n_columns, start : start + run, pair % n_columns] = True
    return hidden.reshape(-1, n_columns)


def transformer(context: Context, share: float, run: int) -> dict[str, Any]:
    """Fit on the masked training and validation months of ETTh1, and fill its test months."""
    import gpuimpute as gi

    truth = context.table("etth1")
    truth = truth.set_index(pd.to_datetime(truth.pop("date")))
    training = truth.loc[:"2017-08"]  # type: ignore[misc]
    truth = (truth - training.mean()) / training.std()
    # The test months start with a whole window.
    truth = truth.iloc[np.count_nonzero(truth.index < "2018-02") % WINDOW :]
    truth = truth.iloc[: len(truth) // WINDOW * WINDOW]
    window, hour = np.divmod(np.arange(len(truth)), WINDOW)
    hidden = hide_in_windows(share, run, len(truth) // WINDOW, truth.shape[1])
    table = truth.mask(hidden).assign(window=window, hour=hour).reset_index(drop=True)
    is_test = truth.index >= "2018-02"

    fitted_rows = table[~is_test][: 10 * WINDOW if context.quick else None]
    imputer = gi.AutoImputer(group="window", time="hour", **OPTIONS).fit(fitted_rows)
    line = table[is_test].groupby("window").transform(interpolated).fillna(0.0)
    fills = {"ours": imputer.transform(table[is_test]), "line": line}
    misses = {name: one[truth.columns] - truth[is_test].to_numpy() for name, one in fills.items()}
    return {name: np.abs(one.to_numpy()[hidden[is_test]]).mean() for name, one in misses.items()}


@dataclass(frozen=True)
class Network:
    table: str
    readings: str

    def load(self, context: Context) -> pd.DataFrame:
        """Return the columns `station`, `at` and the readings, in the order of the first two."""
        table = context.table(self.table)
        if self.table == "beijing":
            table["at"] = pd.to_datetime(table[["year", "month", "day", "hour"]])
        elif self.table == "weather":
            table = table.assign(station=table.origin, at=pd.to_datetime(table.time_hour))
        else:  # Its first 21 columns are stations.
            by_day = table.iloc[:, :21].set_index(pd.to_datetime(table.date).rename("at"))
            table = by_day.melt(var_name="station", value_name="riders", ignore_index=False)
            table = table[table.station != "ridership"].reset_index()
        table = table[["station", "at", *self.readings.split()]]
        return table.groupby("station").head(100) if context.quick else table


NETWORKS = {
    "12 stations in Beijing": Network("beijing", "PM2.5 NO2 O3 CO"),
    "The same, with other readings": Network("beijing", "PM10 SO2 TEMP WSPM"),
    "3 airports of New York": Network("weather", "temp dewp pressure visib"),
    "20 rail stations in Chicago, by day": Network("modeldata::Chicago", "riders"),
}
ROWS_AN_OUTAGE, LONGEST_OUTAGE = 70, 72


def outages(n_rows: int, n_columns: int) -> np.ndarray:
    """Hide runs of 2 to 72 rows. Half of them take all of a station's readings."""
    random, hidden = np.random.default_rng(0), np.zeros((n_rows, n_columns), bool)
    for start in random.choice(n_rows, n_rows // ROWS_AN_OUTAGE):
        columns = slice(None) if random.random() < 0.5 else random.integers(n_columns)
        hidden[start : start + int(LONGEST_OUTAGE ** random.random()) + 1, columns] = True
    return hidden


def network(context: Context, case: Network) -> dict[str, Any]:
    import gpuimpute as gi

    truth, names = case.load(context), case.readings.split()
    table = truth.assign(**truth[names].mask(outages(len(truth), len(names))))
    imputer, start = gi.AutoImputer(group="station", time="at", **OPTIONS), time.process_time()
    filled = imputer.fit_fill(table, keep_model=False).table
    seconds = time.process_time() - start
    line = table.groupby("station")[names].transform(interpolated)
    ours, plain = ((one[names] - truth[names]).where(table[names].isna()) for one in (filled, line))
    return {
        "n_rows": len(table),
        "ratios": (ours.abs().mean() / plain.abs().mean()).round(4).to_dict(),
        "true_over_stated": ((ours**2).mean() ** 0.5 / imputer.errors_.error[names]).tolist(),
        "cpu_seconds": seconds,
    }


N_STEPS, N_READINGS, RATE = 1000, 4, 0.05


def panel(first: int, stop: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the truth and the gaps of some sensors. Each has related random walks of its own."""
    random = np.random.default_rng(first)
    steps = random.normal(size=(stop - first, N_STEPS, N_READINGS + 1))
    walks = (steps[:, :, 1:] + steps[:, :, :1]).cumsum(axis=1).reshape(-1, N_READINGS)
    sensor, hour = np.divmod(np.arange(first * N_STEPS, stop * N_STEPS), N_STEPS)
    truth = pd.DataFrame(walks).add_prefix("x")
    table = truth.mask(random.random(walks.shape) < RATE).assign(sensor=sensor, hour=hour)
    return truth, table


def from_parquet(context: Context, n_sensors: int, n_files: int = 10) -> Outcome:
    """Fill a folder by the command, and score its last file."""
    with tempfile.TemporaryDirectory() as name:
        source, target, size = Path(name) / "in", Path(name) / "out", n_sensors // n_files
        source.mkdir()
        for part in range(n_files):
            truth, table = panel(part * size, (part + 1) * size)
            table.to_parquet(source / f"{part}.parquet", row_group_size=250_000)
        flags = ["--group=sensor", "--time=hour", "--memory=1GB", "--seed=0", "--device=cpu"]
        command = [
            sys.executable,
            "-m",
            "gpuimpute",
            "impute",
            str(source),
            "-o",
            str(target),
            *flags,
        ]
        outcome = context.command(command, timeout=1800)
        if outcome["status"] != "ok":
            return outcome
        filled = pd.read_parquet(target / f"{n_files - 1}.parquet")
    line = table.groupby("sensor").transform(interpolated)
    ours, plain = (np.abs((one[truth.columns] - truth).to_numpy()).sum() for one in (filled, line))
    measured = {key: outcome[key] for key in ("wall_seconds", "peak_bytes")}
    return {"n_sensors": n_sensors, "ratio": ours / plain, **measured}


def _run_mixture_on_cpu() -> None:
    """Count the launches of the mixture's two kernels, but take their result from the CPU.

    The emulator would need hours for a million rows of them. The tests compare them with the CPU.
    """
    from gpuimpute.backend.cpu.backend import CpuBackend
    from gpuimpute.backend.cuda.backend import CudaBackend
    from gpuimpute.imputation.stages.base import move
    from tests.backend.emulator import arrays

    def count(*_: Any, **__: Any) -> None:
        arrays.counters.launches += 1

    def expect(gpu: CudaBackend, mixture: Any, scores: Any) -> Any:
        with patch.object(type(gpu.kernels), "launch", count):
            emulated(gpu, mixture, scores)
        counted = vars(arrays.counters).copy()
        found = gpu.to_device(CpuBackend(1).expect(*move((mixture, scores), gpu.to_host)))
        vars(arrays.counters).update(counted)
        return found

    emulated = CudaBackend.expect
    patch.object(CudaBackend, "expect", expect).start()


def count_calls(n_sensors: int) -> dict[str, Any]:
    """Fit on the CPU, and count what a fill asks of the emulated GPU. It needs its own process."""
    if find_spec("tests") is None or shutil.which("g++") is None:
        raise Skipped("the emulator needs g++ and the tests/ folder")
    import gpuimpute as gi
    from gpuimpute.backend.cuda import device
    from tests.backend.emulator import arrays, module

    sys.modules["cupy"], device._driver_shows_gpu = module.cupy, lambda: True
    arrays.memory.capacity = 80 * 2**30  # as an H100 has
    table = panel(0, n_sensors)[1]
    imputer = gi.AutoImputer(group="sensor", time="hour", **OPTIONS).fit(table[: 20 * N_STEPS])
    on_cpu = imputer.transform(table)
    _run_mixture_on_cpu()
    arrays.counters.reset()
    on_gpu = imputer.set_params(device="cuda").transform(table)
    counts = {name: getattr(arrays.counters, name) for name in ("launches", "operations", "syncs")}
    return {"n_rows": len(table), "is_equal": on_gpu.equals(on_cpu), **counts}


def run(context: Context) -> dict[str, Any]:
    result: dict[str, Any] = {"etth1": {}, "networks": {}}
    for title, (share, length, _) in MASKS.items():
        context.log(f"ETTh1, {title}")
        result["etth1"][title] = attempt(transformer, context, share, length)
    for title, case in NETWORKS.items():
        context.log(title)
        result["networks"][title] = attempt(network, context, case)
    context.log("long panels")
    result["parquet"] = attempt(from_parquet, context, 10 if context.quick else 10_000)
    n_sensors = 2 if context.quick else 1000
    result["emulator"] = context.call(
        "bench.sensors:count_calls", timeout=1800, n_sensors=n_sensors
    )
    return result


def _render_transformer(outcomes: dict[str, Outcome]) -> str:
    rows, ratios = [], []
    for title, o in outcomes.items():
        if o["status"] != "ok":
            rows.append([title, draw.why(o), "", "", ""])
            continue
        published = MASKS[title][2]
        ratios.append(o["ours"] / published)
        errors = (f"{error:.3f}" for error in (o["ours"], published, o["line"]))
        rows.append([title, *errors, f"{ratios[-1]:.2f}"])
    if len(ratios) == len(MASKS):
        rows.append(["Geometric mean", "", "", "", f"**{cases.geometric_mean(ratios):.2f}**"])
    header = ["Hidden in ETTh1", "Our error", "Best published", "A line", "Ours / best published"]
    return draw.table(header, rows)


def _render_networks(outcomes: dict[str, Outcome]) -> str:
    rows = []
    for title, o in outcomes.items():
        if o["status"] != "ok":
            rows.append([title, draw.why(o), "", "", "", ""])
            continue
        mean = cases.geometric_mean(list(o["ratios"].values()))
        each = ", ".join(f"{name} {ratio:.2f}" for name, ratio in o["ratios"].items())
        stated = f"{min(o['true_over_stated']):.2f} to {max(o['true_over_stated']):.2f}"
        seconds = draw.seconds(o["cpu_seconds"])
        rows.append([title, f"{o['n_rows']:,}", f"**{mean:.2f}**", each, stated, seconds])
    header = ["Network", "Rows", "Error / a line's", "By reading", "True / stated error"]
    return draw.table([*header, "CPU time"], rows)


def _render_panels(files: Outcome, emulator: Outcome) -> str:
    sentences = [
        f"The command filled {files['n_sensors'] * N_STEPS:,} rows of {files['n_sensors']:,} "
        f"sensors from Parquet in {draw.seconds(files['wall_seconds'])}, with a peak of "
        f"**{draw.size(files['peak_bytes'])}** and {files['ratio']:.2f} of a line's error."
        if files["status"] == "ok"
        else f"The panel in Parquet: {draw.why(files)}.",
        f"On the GPU emulator, a fitted imputer filled {emulator['n_rows']:,} such rows with "
        f"**{emulator['launches'] + emulator['operations']:,}** array calls and kernel launches. "
        f"Its fills {'equal' if emulator['is_equal'] else '**differ from**'} those of the CPU."
        if emulator["status"] == "ok"
        else f"The panel on the emulator: {draw.why(emulator)}.",
    ]
    return " ".join(sentences)


def render(result: dict[str, Any], folder: Path) -> str:
    tables = _render_transformer(result["etth1"]), _render_networks(result["networks"])
    return "\n\n".join([*tables, _render_panels(result["parquet"], result["emulator"])])
