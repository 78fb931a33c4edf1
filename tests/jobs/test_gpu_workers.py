import sys
from types import SimpleNamespace

import pytest

import gpuimpute as gi

cluster = pytest.importorskip("gpuimpute.jobs.cluster")


def test_workers_need_a_gpu_each_and_get_no_share_of_memory(monkeypatch):
    monkeypatch.setattr(cluster, "gpu_present", lambda: True)
    monkeypatch.setitem(sys.modules, "dask_cuda", None)
    with pytest.raises(gi.DeviceError, match=r"import of dask_cuda.*dask-cuda13"):
        cluster._local_cluster(1, "auto")
    monkeypatch.setitem(sys.modules, "dask_cuda", SimpleNamespace(LocalCUDACluster=dict))
    monkeypatch.setitem(sys.modules, "dask_cuda.utils", SimpleNamespace(get_n_gpus=lambda: 2))
    assert cluster._local_cluster(2, "auto")["memory_limit"] == 0
    with pytest.raises(gi.InputError, match="Pass --workers 2"):
        cluster._local_cluster(4, "auto")
