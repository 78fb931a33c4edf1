import json
import sys

import pytest

from gpuimpute.backend.cuda.backend import CudaBackend
from gpuimpute.cli import main


def doctor(capsys, *flags):
    with pytest.raises(SystemExit) as stop:
        main(["doctor", *flags])
    return stop.value.code, capsys.readouterr()


def statuses(output):
    return {check["check"]: check["status"] for check in json.loads(output.out)["checks"]}


def test_machine_with_no_gpu_is_healthy(capsys):
    status, output = doctor(capsys)
    assert status == 0
    lines = [" ".join(line.split()) for line in output.out.splitlines()]
    assert lines[-2:] == ["GPU skipped none is visible", "No problem found."]
    assert lines[-3].startswith("CPU ok")
    assert any(line.startswith("numba 0.") for line in lines)


def test_working_gpu_passes_every_check(cuml, capsys):
    status, output = doctor(capsys, "--json")
    found = statuses(output)
    assert found.pop("cuDF") in ("ok", "skipped")
    assert (status, len(found), set(found.values())) == (0, 12, {"ok"}), output.out
    assert cuml


def test_wrong_answer_from_the_gpu_is_found(cuda, capsys, monkeypatch):
    right = CudaBackend.fill_nearest
    monkeypatch.setattr(CudaBackend, "fill_nearest", lambda *args: right(*args) * (1 + 1e-9))
    status, output = doctor(capsys, "--json")
    assert status == 1
    assert (statuses(output)["Proximity fill"], statuses(output)["Forest"]) == ("failed", "ok")


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_unusable_gpu_fails_and_says_why(cuda, capsys, monkeypatch, device):
    monkeypatch.setitem(sys.modules, "cupy", None)
    status, output = doctor(capsys, "--device", device)
    assert status == 1
    assert "CuPy is not installed" in output.out


def test_misspelt_device_is_bad_input(capsys):
    status, output = doctor(capsys, "--device", "gpu")
    assert status == 2
    assert "device='gpu'" in output.err
