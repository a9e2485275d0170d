"""Runs tile-kernels' own tests on a Hopper GPU against its installed wheel, with the JIT forbidden.

`first-calls` times the first call of each kernel that the tests use: the factory, and the launch until it has ended.
`speed` also compiles each of them with TileLang's JIT, which needs nvcc, and times both on the test's own arguments.
The exit code is 1 if a test fails, a first call takes more than 20 ms, or a kernel is more than 3% slower.
Usage: python benchmarks/tile_kernels_gpu.py {first-calls,speed} UNPACKED_SDIST [FAMILY...]
"""

import argparse
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch

MOST_MILLISECONDS = 20
MOST_SLOWDOWN = 1.03
TURNS = 200


def copy_of(value: Any) -> Any:
    """Some kernels add to their outputs, so the timed launches must not touch the test's own tensors."""
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device).copy_(value)


def median_times(kernels: list[Callable[..., Any]], operands: list[Any]) -> list[float]:
    """Time the kernels in turns, in milliseconds. The flush of L2 also keeps the GPU busy while the host launches."""
    flush = torch.empty(512 << 20, dtype=torch.uint8, device="cuda")
    events: list[list[tuple[Any, Any]]] = [[] for _ in kernels]
    for kernel in kernels:
        kernel(*operands)
    order = random.Random(0)
    for _ in range(TURNS):
        # Always going first or second can change a short kernel's time by a tenth, so the order is random.
        for kernel, own in order.sample(list(zip(kernels, events, strict=True)), len(kernels)):
            start = torch.cuda.Event(enable_timing=True)
            end = torch.cuda.Event(enable_timing=True)
            flush.zero_()
            start.record()
            kernel(*operands)
            end.record()
            own.append((start, end))
    torch.cuda.synchronize()
    return [statistics.median(start.elapsed_time(end) for start, end in own) for own in events]


class Observer:
    """Stands between the package and its factories, and measures each kernel at its first launch."""

    def __init__(self, compares: bool) -> None:
        import tile_kernels._kbuild_tilelang  # noqa: F401  Only the built wheel has this module.
        from tilelang.jit import JITImpl

        self.results: dict[str, float] = {}  # Each is a first call in milliseconds, or the ratio to the JIT's time.
        self._compares = compares
        self._seen: set[int] = set()
        self._served = JITImpl.__call__
        JITImpl.__call__ = lambda factory, *args, **kwargs: self._call(factory, args, kwargs)

    def _call(self, factory: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        started = time.perf_counter()
        kernel = self._served(factory, *args, **kwargs)
        factory_seconds = time.perf_counter() - started
        if id(kernel) in self._seen:
            return kernel
        self._seen.add(id(kernel))
        name = Path(kernel.adapter.libpath).stem

        def first_launch(*operands: Any) -> Any:
            if self._compares:
                twin = jit_twin(factory, args, kwargs)
                ours, theirs = median_times([kernel, twin], list(map(copy_of, operands)))
                self.results[name] = ours / theirs
                return kernel(*operands)
            torch.cuda.synchronize()
            started = time.perf_counter()
            result = kernel(*operands)
            torch.cuda.synchronize()
            self.results[name] = (factory_seconds + time.perf_counter() - started) * 1e3
            return result

        return first_launch


def jit_twin(factory: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`tilelang.compile` is what a factory calls when there is no wheel to answer for it."""
    import tilelang

    options = {name: getattr(factory, name) for name in ("out_idx", "pass_configs", "compile_flags")}
    return tilelang.compile(factory.get_tir(*args, **kwargs), **options)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["first-calls", "speed"])
    parser.add_argument("sdist", type=Path)
    parser.add_argument("families", nargs="*", default=["transpose", "engram"], help="folders or files of its tests")
    options = parser.parse_args()
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        parser.error("this needs a Hopper GPU")
    compares = options.measure == "speed"
    # The tests are copied away from the sources, so that they can import only the installed package.
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(options.sdist / "tests", Path(scratch, "tests"))
        # The tests define options that pytest-benchmark also has, so no installed plugin may load.
        os.environ |= {"KBUILD_TILELANG_JIT": "forbid", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        if not compares:
            os.environ |= {"CUDA_HOME": f"{scratch}/no-nvcc", "TILELANG_CACHE_DIR": f"{scratch}/cache"}
        observer = Observer(compares)
        os.chdir(scratch)
        code = pytest.main(["-q", "-m", "not benchmark", *(f"tests/{family}" for family in options.families)])
    limit = MOST_SLOWDOWN if compares else MOST_MILLISECONDS
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"| Kernel | {'Time over that of the JIT' if compares else 'First call, ms'} |\n|---|---|")
    for name, result in observer.results.items():
        print(f"| {name} | {result:.3f}{' (too slow)' if result > limit else ''} |")
    return int(code != 0 or not observer.results or max(observer.results.values()) > limit)


if __name__ == "__main__":
    sys.exit(main())
