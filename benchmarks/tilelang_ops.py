"""The TileLang template's operators on a GPU: the first call, and the GEMM beside torch.addmm.

Run it where the wheel of `kbuild init --template tilelang tdemo` is installed. With --jit PROJECT it instead times
the same GEMM's first call through TileLang's own JIT, which needs tilelang and nvcc.
Usage: python benchmarks/tilelang_ops.py [--jit PROJECT]
"""

import argparse
import importlib
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

SIZE = 4096
HOPPER = {"rows": 128, "columns": 256, "depth": 64, "stages": 3, "threads": 256}


def wall(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) * 1000


def teraflops(calls: dict[str, Callable[[], object]], rounds: int = 100) -> dict[str, float]:
    """They take turns, so that all meet the same clocks."""
    flush = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    events: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            flush.zero_()
            start.record()
            call()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    return {
        n: 2 * SIZE**3 / statistics.median(a.elapsed_time(b) for a, b in pairs) / 1e9 for n, pairs in events.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jit", type=Path, metavar="PROJECT")
    project = parser.parse_args().jit
    a, b, bias = (torch.randn(shape, device="cuda", dtype=torch.float16) for shape in ((SIZE, SIZE),) * 2 + ((SIZE,),))
    print(torch.cuda.get_device_name(), torch.__version__)
    if project:
        os.environ["TILELANG_DISABLE_CACHE"] = "1"
        sys.path.insert(0, str(project / "kernels"))
    print(f"import      {wall(lambda: importlib.import_module('gemm' if project else 'tdemo')):8.1f} ms")
    if project:
        print(f"first call  {wall(lambda: sys.modules['gemm'].gemm_bias(**HOPPER)(a, b, bias)):8.1f} ms")
        return
    ours = sys.modules["tdemo"].gemm_bias
    print(f"first call  {wall(lambda: ours(a, b, bias)):8.1f} ms")
    for name, rate in teraflops(
        {"gemm_bias": lambda: ours(a, b, bias), "addmm": lambda: torch.addmm(bias, a, b)}
    ).items():
        print(f"{name:12}{rate:8.0f} TFLOP/s")


if __name__ == "__main__":
    main()
