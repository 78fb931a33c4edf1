"""Importing cuDF or cuML hands CuPy's allocations to RMM."""

import sys
from types import SimpleNamespace

import pytest

from gpuimpute.backend import get_backend


class Direct:
    pass


@pytest.mark.parametrize("has_pool", [False, True])
def test_a_pool_is_used_and_not_counted_as_taken(cuda, counters, monkeypatch, has_pool):
    def allocator(size):
        raise AssertionError

    allocator.__module__, resource = "rmm.allocators.cupy", object() if has_pool else Direct()
    mr = SimpleNamespace(CudaMemoryResource=Direct, get_current_device_resource=lambda: resource)
    monkeypatch.setitem(sys.modules, "rmm", SimpleNamespace(mr=mr))
    backend, held = get_backend("cuda"), cuda.zeros(1000)
    with cuda.cuda.using_allocator(allocator):
        taken = cuda.cuda.Device().mem_info[1] - backend.free_memory()
        assert taken == 0 if has_pool else taken >= held.nbytes
        with backend.stage("grow"):
            assert (cuda.cuda.get_allocator() is allocator) == has_pool
        assert cuda.cuda.get_allocator() is allocator
