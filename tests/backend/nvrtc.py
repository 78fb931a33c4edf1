"""Compile CUDA source with NVRTC, which needs no GPU."""

import ctypes
import re
from functools import cache
from importlib import metadata

PACKAGES = {12: "nvidia-cuda-nvrtc-cu12", 13: "nvidia-cuda-nvrtc"}


def installed(version):
    return any(metadata.distributions(name=PACKAGES[version]))


@cache
def load_nvrtc(version):
    """Through ctypes, because one process can hold cuda-bindings for only one CUDA version."""
    package = metadata.distribution(PACKAGES[version])
    paths = {file.name: str(file.locate()) for file in package.files}
    ctypes.CDLL(next(paths[name] for name in paths if name.startswith("libnvrtc-builtins.so")))
    return ctypes.CDLL(paths[f"libnvrtc.so.{version}"])


def compile_source(text, architecture, options, version):
    """The PTX and the assembler's resource report."""
    nvrtc, program = load_nvrtc(version), ctypes.c_void_p()

    def fetch(what):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.value.decode()

    # CuPy adds -ftz=true to whatever it is given. A cached result would come with no report.
    options = [
        *options,
        "-ftz=true",
        f"-arch=sm_{architecture}",
        "--ptxas-options=-v",
        "--no-cache",
    ]
    argv = (ctypes.c_char_p * len(options))(*map(str.encode, options))
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), text.encode(), b"kernels.cu", 0, None, None)
    status = nvrtc.nvrtcCompileProgram(program, len(options), argv)
    assert status == 0, fetch("ProgramLog")
    result = fetch("PTX"), fetch("ProgramLog")
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return result


def resources(report):
    """Each kernel's registers and bytes of static shared memory, from the assembler's report."""
    found = re.findall(r"entry function '(\w+)'.*?Used (\d+) registers([^\n]*)", report, re.DOTALL)
    return {
        name: {
            "registers": int(registers),
            "static_bytes": sum(map(int, re.findall(r"(\d+) bytes smem", rest))),
        }
        for name, registers, rest in found
    }
