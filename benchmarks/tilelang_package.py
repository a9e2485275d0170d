"""Compares the installed wheel of a TileLang package with TileLang's JIT. It needs nvcc, and no GPU.

For each call in the list of specialisations, it times the factory in the wheel and under the JIT, and compares the
machine code of the two. Run it outside the package's sources, with a Python that has the wheel and kbuild.
The exit code is 1 if any code differs, or if the wheel takes more than 20 ms for a call.
Usage: python benchmarks/tilelang_package.py PACKAGE LIST [--first N] [--count N]
"""

import argparse
import importlib
import io
import os
import runpy
import statistics
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import tilelang
from elftools.elf.elffile import ELFFile
from tilelang.contrib import nvcc
from tilelang.jit import JITImpl

from kbuild.shipped.tilelang.device import fake_device

MOST_MILLISECONDS = 20
H100 = {"arch": "90a", "sm_count": 132, "shared_memory": 227 << 10}

Call = tuple[Any, tuple[Any, ...], dict[str, Any]]


def listed_calls(path: str) -> list[Call]:
    calls: list[Call] = []
    with mock.patch.object(JITImpl, "__call__", lambda factory, *args, **kwargs: calls.append((factory, args, kwargs))):
        runpy.run_path(path)
    return calls


def machine_code(binary: bytes) -> list[bytes]:
    """Return the instructions of each kernel in a cubin, or in a fatbin that holds one uncompressed cubin."""
    cubin = ELFFile(io.BytesIO(binary[binary.index(b"\x7fELF") :]))
    code = sorted(section.data() for section in cubin.iter_sections() if section.name.startswith(".text."))
    assert code
    return code


def from_the_wheel(call: Call) -> tuple[float, list[bytes]]:
    factory, args, kwargs = call
    started = time.perf_counter()
    kernel = factory.compile(*args, **kwargs)
    seconds = time.perf_counter() - started
    return seconds, machine_code(Path(kernel.adapter.libpath).with_suffix(".fatbin").read_bytes())


def from_the_jit(call: Call) -> tuple[float, list[bytes]]:
    factory, args, kwargs = call
    compile_cuda = nvcc.compile_cuda
    cubins = []

    def keep_cubin(*args: Any, **kwargs: Any) -> bytearray:
        cubins.append(compile_cuda(*args, **kwargs))
        return cubins[-1]

    target = tilelang.tvm.target.Target({"kind": "cuda", "arch": f"sm_{H100['arch']}"})
    options = {name: getattr(factory, name) for name in ("out_idx", "pass_configs", "compile_flags")}
    started = time.perf_counter()
    with target, mock.patch.object(nvcc, "compile_cuda", keep_cubin):
        tilelang.compile(factory.get_tir(*args, **kwargs), target=target, **options)
    return time.perf_counter() - started, machine_code(bytes(cubins[0]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("package", help="the name to import")
    parser.add_argument("list", help="the file of tilelang.specialisations")
    parser.add_argument("--first", type=int, default=0, help="skip this many calls")
    parser.add_argument("--count", type=int, help="compare only this many")
    options = parser.parse_args()
    os.environ |= {"KBUILD_TILELANG_JIT": "forbid", "TILELANG_PRINT_ON_COMPILATION": "0"}
    tilelang.disable_cache()
    fake_device(H100)
    importlib.import_module(options.package)
    calls = listed_calls(options.list)[options.first :][: options.count]
    # The wheel goes first, so that it gains nothing from what the JIT has warmed up.
    built = [from_the_wheel(call) for call in calls]
    print("| Factory | The wheel | The JIT | Machine code |\n|---|---|---|---|")
    jit_times = []
    differing = 0
    for call, (seconds, code) in zip(calls, built, strict=True):
        jit_seconds, jit_code = from_the_jit(call)
        jit_times.append(jit_seconds)
        differing += code != jit_code
        verdict = "same" if code == jit_code else "differs"
        print(f"| {call[0].func.__name__} | {seconds * 1e3:.1f} ms | {jit_seconds:.1f} s | {verdict} |", flush=True)
    times = [seconds * 1e3 for seconds, _ in built]
    print(f"The wheel: median {statistics.median(times):.1f} ms, slowest {max(times):.1f} ms.")
    print(f"The JIT: median {statistics.median(jit_times):.1f} s. {differing} of {len(calls)} differ in their code.")
    return int(differing > 0 or max(times) > MOST_MILLISECONDS)


if __name__ == "__main__":
    sys.exit(main())
