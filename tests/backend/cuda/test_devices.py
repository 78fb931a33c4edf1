"""Choosing a GPU: each way in which it can be unusable gets a message that says why."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpuimpute.backend import get_backend
from gpuimpute.backend.cuda.device import _announce_compiling
from gpuimpute.backend.cuda.launcher import Kernels
from gpuimpute.errors import DeviceError, GpuImputeWarning
from tests.backend.emulator import module


def raising(error):
    def function(*_):
        raise error

    return function


def test_auto_takes_a_usable_gpu(cuda):
    assert get_backend().name == get_backend("cuda:0").name == "cuda"


@pytest.mark.filterwarnings("error")
def test_auto_is_silent_when_gpus_are_hidden(cuda, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert get_backend().name == "cpu"


def test_no_cupy_and_no_gpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(DeviceError, match="no NVIDIA GPU was found"):
        get_backend("cuda")


def test_auto_warns_about_a_gpu_without_cupy(cuda, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.warns(GpuImputeWarning, match=r"CuPy is not installed; install gpuimpute\[cuda13"):
        assert get_backend().name == "cpu"


@pytest.mark.parametrize("version", ["13.6.0", "14.0.0rc1", "14.1.0"])
def test_old_cupy_runs_with_a_warning(cuda, monkeypatch, version):
    monkeypatch.setattr(cuda, "__version__", version)
    with pytest.warns(GpuImputeWarning, match=f"CuPy {version} is older"):
        assert get_backend().name == "cuda"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("version", ["14.1.1", "14.10.0", "15.0.0a1", "14.2.0+rocm"])
def test_recent_cupy_is_silent(cuda, monkeypatch, version):
    monkeypatch.setattr(cuda, "__version__", version)
    assert get_backend().name == "cuda"


def test_old_driver(cuda, monkeypatch):
    failure = raising(RuntimeError("cudaErrorInsufficientDriver"))
    monkeypatch.setattr(cuda.cuda.runtime, "getDeviceCount", failure)
    with pytest.raises(DeviceError, match="InsufficientDriver; update the driver"):
        get_backend("cuda")


def test_missing_compiler(cuda, monkeypatch):
    monkeypatch.setattr(Kernels, "load", raising(OSError("libnvrtc.so.13: no such file")))
    with pytest.raises(DeviceError, match="libnvrtc"):
        get_backend("cuda")


def test_missing_headers(cuda, monkeypatch):
    failure = raising(RuntimeError("Failed to find CUDA headers"))
    monkeypatch.setattr(cuda, "arange", failure)
    with pytest.raises(DeviceError, match="CUDA headers"):
        get_backend("cuda")


def test_missing_cublas(cuda, counters, monkeypatch):
    failure = raising(ImportError("libcublas.so.13: cannot open shared object file"))
    monkeypatch.setattr(cuda.ndarray, "__matmul__", failure)
    with pytest.raises(DeviceError, match="cuBLAS fails to load"):
        get_backend("cuda")


@pytest.mark.parametrize("is_cached", [False, True])
def test_the_wait_for_kernels_is_announced(monkeypatch, tmp_path, caplog, is_cached):
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
    if is_cached:
        (tmp_path / "0a1b.cubin").touch()
    _announce_compiling.__wrapped__()
    assert ("Compiling kernels" in caplog.text) != is_cached


def test_second_gpu_from_another_thread_and_beside_the_first(cuda, counters, monkeypatch):
    monkeypatch.setattr(cuda.cuda.runtime, "getDeviceCount", lambda: 2)
    second, first = get_backend("cuda:1"), get_backend("cuda:0")

    def device_used(backend):
        return backend.count_shared(backend.to_device(np.zeros((1, 2), np.int32))).device.id

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(device_used, second).result() == 1
    assert [device_used(second), device_used(first)] == [1, 0]


def test_ordinal_beyond_the_last_gpu(cuda):
    with pytest.raises(DeviceError, match=r"cuda:99: \d+ GPU"):
        get_backend("cuda:99")


def test_looking_for_a_gpu_does_not_import_cupy():
    code = "import sys, gpuimpute.backend as b; b.gpu_present(); print('cupy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_stage_is_an_nvtx_range_that_closes_on_error(gpu, counters):
    with pytest.raises(KeyError), gpu.stage("grow"):
        assert module.ranges == ["gpuimpute: grow"]
        raise KeyError
    assert module.ranges == []
    assert counters.syncs == 0
