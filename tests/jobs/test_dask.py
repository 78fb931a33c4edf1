"""Dask gives the single-process result, on a real cluster of processes on loopback."""

import os
import signal
from functools import wraps
from pathlib import Path

import dask
import dask.dataframe as dd
import pandas as pd
import pyarrow.parquet as pq
import pytest
from distributed import Client, LocalCluster, WorkerPlugin

import gpuimpute as gi
from gpuimpute import tags

OPTIONS = {"method": "proximity", "max_fit_rows": 300, "random_state": 4, "device": "cpu"}
FLAGS = "--method proximity --max-fit-rows 300 --seed 4 --device cpu --jobs 1"


@pytest.fixture(autouse=True)
def keep_string_dtypes():
    with dask.config.set({"dataframe.convert-string": False}):
        yield


@pytest.fixture(scope="module")
def expected(gappy):
    return gi.impute(gappy, **OPTIONS)


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    ) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        client.wait_for_workers(2)
        yield client


def count_models():
    """Count the imputers that this worker unpickles from now on."""
    rebuild, gi.RoughImputer.n_arrived = tags.rebuild, 0

    def counting(name, *rest):
        gi.RoughImputer.n_arrived += name == "rough engine"
        return rebuild(name, *rest)

    # A worker still pickles by this name.
    tags.rebuild = wraps(rebuild)(counting)


class KillOnce(WorkerPlugin):
    """Kills the first worker that starts a second task of some kind, while it holds results."""

    def __init__(self, marker, prefix):
        self.marker, self.prefix, self.n_started = marker, prefix, 0

    def transition(self, key, start, finish, **_):
        if finish == "executing" and str(key).startswith(self.prefix):
            self.n_started += 1
            if self.n_started == 2 and not self.marker.exists():
                self.marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture
def kill(client, tmp_path):
    marker = tmp_path / "killed"
    yield lambda prefix: client.register_plugin(KillOnce(marker, prefix), name="kill")
    client.wait_for_workers(2)
    client.unregister_worker_plugin("kill")
    assert marker.exists()


@pytest.mark.parametrize("n_partitions", [1, 20])
def test_partitions_do_not_matter(gappy, expected, n_partitions):
    frame = dd.from_pandas(gappy, n_partitions)
    lazy = gi.impute(frame, **OPTIONS)
    assert isinstance(lazy, dd.DataFrame)
    assert lazy.divisions == frame.divisions
    pd.testing.assert_frame_equal(lazy.compute(), expected, check_exact=True)


@pytest.mark.parametrize("max_fit_rows", [100, 10_000])
def test_empty_partitions_categories_and_indicators(gappy, max_fit_rows):
    options = {"method": "rough", "add_indicator": True, "random_state": 0}
    table = gappy.astype({"side": "category"}).assign(row=range(len(gappy)))
    lazy = gi.impute(
        dd.from_pandas(table, 6).query("row > 500"), max_fit_rows=max_fit_rows, **options
    )
    expected = gi.impute(table.query("row > 500"), max_fit_rows=max_fit_rows, **options)
    pd.testing.assert_frame_equal(lazy.compute(), expected, check_exact=True)
    assert lazy.dtypes.equals(expected.dtypes)


def test_errors_and_warnings_come_back_from_the_workers(client, gappy):
    frame = dd.from_pandas(gappy.assign(void=float("nan")), 3)
    with pytest.warns(gi.GpuImputeWarning, match="void"):
        gi.impute(frame, method="rough")
    with pytest.raises(gi.InputError, match="absent"):
        gi.impute(frame, method="rough", columns=["absent"])


def test_a_frame_survives_a_killed_worker(kill, gappy, expected):
    lazy = gi.impute(dd.from_pandas(gappy, 8), n_jobs=1, **OPTIONS)
    kill(prefix="")
    pd.testing.assert_frame_equal(lazy.compute(), expected, check_exact=True)


def test_the_model_is_sent_once_to_each_worker(client, cluster, command, gappy):
    gappy.to_parquet("in.parquet")
    command("impute in.parquet -o first.parquet --method rough --save-model m")
    client.run(count_models)
    command(
        f"apply m in.parquet -o out.parquet --memory 100kB --scheduler {cluster.scheduler_address}"
    )
    assert pd.read_parquet("out.parquet").equals(pd.read_parquet("first.parquet"))
    assert pq.ParquetFile("out.parquet").num_row_groups > 10
    assert list(client.run(lambda: gi.RoughImputer.n_arrived).values()) == [1, 1]


def test_the_command_survives_a_killed_worker(cluster, kill, command, folder, expected):
    kill(prefix="_fill_file")
    command(f"impute parts -o out {FLAGS} --scheduler {cluster.scheduler_address}")
    pd.testing.assert_frame_equal(pd.read_parquet("out"), expected, check_exact=True)
    assert len(os.listdir("out")) == 6


def test_workers_fill_the_chunks_of_one_file(command, gappy):
    gappy.to_csv("in.csv", index=False)
    command(f"impute in.csv -o alone.csv {FLAGS} --method rough")
    command(f"impute in.csv -o spread.csv {FLAGS} --method rough --workers 2 --memory 500kB")
    assert Path("spread.csv").read_bytes() == Path("alone.csv").read_bytes()


def test_workers_draw_what_one_process_does(cluster, command, folder, gappy):
    flags = f"--scheduler {cluster.scheduler_address} --jobs 1 --device cpu -q"
    command(f"impute parts -o out --draws 2 --max-fit-rows 300 --seed 4 --save-model m {flags}")
    command(f"apply m parts -o out.parquet {flags}")
    expected = gi.multiple_impute(gappy, 2, max_fit_rows=300, random_state=4)[1]
    for name in ("out-2", "out-2.parquet"):
        pd.testing.assert_frame_equal(pd.read_parquet(name), expected, check_exact=True)


def test_a_worker_of_another_release_is_refused(command, folder, client, gappy):
    def set_release(release):
        from gpuimpute import _version

        _version.__version__ = release

    one_worker = list(client.nthreads())[:1]
    client.run(set_release, "0.0.1", workers=one_worker)
    try:
        with pytest.raises(gi.InputError, match=r"worker has gpuimpute 0\.0\.1"):
            gi.impute(dd.from_pandas(gappy, npartitions=2), **OPTIONS)
        refusal = command(f"impute parts -o out --scheduler {client.scheduler.address}", status=2)
        assert "worker has gpuimpute 0.0.1" in refusal.err
    finally:
        client.run(set_release, gi.__version__)
