import pytest

from gpuimpute import InputError
from gpuimpute.backend import free_host_memory, memory, parse_memory


@pytest.mark.parametrize(
    ("size", "expected"),
    [(512, 512), ("2GB", 2 * 10**9), ("1.5 MiB", 3 * 2**19), ("4g", 4 * 10**9)],
)
def test_sizes(size, expected):
    assert parse_memory(size) == expected


@pytest.mark.parametrize("size", ["lots", "-1GB", 0, ""])
def test_what_is_no_size_is_refused(size):
    with pytest.raises(InputError, match="memory="):
        parse_memory(size)


def test_a_containers_limit_bounds_the_free_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text("max\n")
    assert free_host_memory() > 10**7
    (tmp_path / "memory.max").write_text("10000000\n")
    assert 0 < free_host_memory() < 10**7
