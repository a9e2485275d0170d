"""Bandwidth of kbuild_kernels beside a device copy and PyTorch, in one run on one GPU.

Usage, with the wheel installed: python benchmarks/kernels.py [--rows 16384] [--hidden 4096] [--no-peers]
"""

import argparse
import statistics
from collections.abc import Callable

import kbuild_kernels as kernels
import torch
import torch.nn.functional as functional

ROUNDS = 200
TARGET = 0.95


def median_microseconds(work: dict[str, Callable[[], object]]) -> dict[str, float]:
    """The candidates take turns, so that a drifting clock touches all alike. L2 is flushed before each."""
    flush = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    events: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in work}
    for _ in range(ROUNDS + 10):
        for name, function in work.items():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            flush.zero_()
            start.record()
            function()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    return {name: 1e3 * statistics.median(a.elapsed_time(b) for a, b in pairs[10:]) for name, pairs in events.items()}


def rmsnorm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, weight.shape, weight, 1e-6)


def add_rmsnorm(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    total = x + residual
    return rmsnorm(total, weight), total


def silu_and_mul(x: torch.Tensor) -> torch.Tensor:
    gate, up = x.chunk(2, dim=-1)
    return functional.silu(gate) * up


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=16384)
    parser.add_argument("--hidden", type=int, default=4096)
    parser.add_argument("--no-peers", action="store_true", help="leave out eager PyTorch and torch.compile")
    options = parser.parse_args()

    def randn(*shape: int) -> torch.Tensor:
        return torch.randn(*shape, dtype=torch.bfloat16, device="cuda")

    x, y, residual, copy = (randn(options.rows, options.hidden) for _ in range(4))
    wide, weight = randn(options.rows, 2 * options.hidden), randn(options.hidden)
    # Ours, PyTorch's, the arguments, and the bytes that must move in units of one rows x hidden matrix.
    cases = {
        "rmsnorm": (kernels.rmsnorm, rmsnorm, (x, weight), 2),
        "fused_add_rmsnorm": (kernels.fused_add_rmsnorm, add_rmsnorm, (y, residual, weight), 4),
        "silu_and_mul, hidden out": (kernels.silu_and_mul, silu_and_mul, (wide,), 3),
        "silu_and_mul, hidden in": (kernels.silu_and_mul, silu_and_mul, (x,), 1.5),
    }
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {options.rows} x {options.hidden} bf16")
    print(f"{'':26}{'us':>8}{'TB/s':>7}{'copy TB/s':>11}{'of copy':>9}{'eager us':>10}{'compiled us':>13}")
    shares = []
    for name, (ours, peer, args, matrices) in cases.items():
        work = {"ours": lambda f=ours, a=args: f(*a), "copy": lambda: copy.copy_(x)}
        if not options.no_peers:
            compiled = torch.compile(peer, dynamic=False)
            work |= {"eager": lambda f=peer, a=args: f(*a), "compiled": lambda f=compiled, a=args: f(*a)}
        times = median_microseconds(work)
        rate, limit = matrices * x.nbytes / times["ours"] / 1e6, 2 * x.nbytes / times["copy"] / 1e6
        shares.append(rate / limit)
        peers = "" if options.no_peers else f"{times['eager']:10.1f}{times['compiled']:13.1f}"
        print(f"{name:26}{times['ours']:8.1f}{rate:7.2f}{limit:11.2f}{rate / limit:9.1%}{peers}")
    return 0 if min(shares) >= TARGET else 1


if __name__ == "__main__":
    raise SystemExit(main())
