"""Measures silu_and_mul beside tf-kernel's, and the backward kernels beside a device copy, on real models' shapes.

Usage, with the wheel and tf-kernel installed: python benchmarks/rowwise.py
"""

import itertools
import statistics
from collections.abc import Callable
from functools import partial

import kbuild_kernels as kernels
import tf_kernel
import torch
from torch import Tensor

from gpu_timing import Workload, cold_microseconds, describe_machine, summarize

# These are from DeepSeek-V3, Llama 70B, Qwen2.5 7B, FLUX and Wan.
HIDDEN_SIZES = (7168, 8192, 3584, 3072, 5120, 1536)
INTERMEDIATE_SIZES = (2048, 18432, 28672, 18944, 12288, 13824)
ROWS = (1, 16, 64, 256, 1000, 4608, 8192)
TRAINING_ROWS = (1000, 4608, 8192)
REPEATS = 7


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def copy_of(matrices: int, rows: int, columns: int) -> Workload:
    """Return a copy that reads and writes as many bytes, in all, as this number of matrices has."""
    source = randn(matrices * rows * columns // 2)
    return partial(torch.empty_like(source).copy_, source)


def silu_and_mul(rows: int, columns: int) -> tuple[Workload, Workload]:
    x = randn(rows, 2 * columns)
    return partial(kernels.silu_and_mul, x), partial(tf_kernel.silu_and_mul, x)


def norm_backward(adds_residual: bool, rows: int, columns: int) -> tuple[Workload, Workload]:
    residual = randn(rows, columns) if adds_residual else None
    arguments = (randn(rows, columns), residual, randn(rows, columns), randn(columns), 0.0, 1e-6)
    return partial(torch.ops.kbuild_kernels.rmsnorm_backward, *arguments), copy_of(3 + adds_residual, rows, columns)


def gated_backward(name: str, rows: int, columns: int) -> tuple[Workload, Workload]:
    op = getattr(torch.ops.kbuild_kernels, f"{name}_backward")
    return partial(op, randn(rows, columns), randn(rows, 2 * columns)), copy_of(5, rows, columns)


def measure(make: Callable[[], tuple[Workload, Workload]]) -> dict[str, float]:
    """Return the median times over several sets of tensors.

    One measurement differs from the next by about 0.2 us, which is 3% of the shortest calls.
    """
    repeats = [dict(zip(("ours", "peer"), make(), strict=True)) for _ in range(REPEATS)]
    runs = [cold_microseconds(workloads) for workloads in repeats]
    return {name: statistics.median(times[name] for times in runs) for name in runs[0]}


def main() -> None:
    cases = {
        "silu_and_mul": (silu_and_mul, ROWS, INTERMEDIATE_SIZES),
        "rmsnorm backward": (partial(norm_backward, False), TRAINING_ROWS, HIDDEN_SIZES),
        "fused_add_rmsnorm backward": (partial(norm_backward, True), TRAINING_ROWS, HIDDEN_SIZES),
    }
    for name in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"):
        cases[f"{name} backward"] = (partial(gated_backward, name), TRAINING_ROWS, INTERMEDIATE_SIZES)
    print(describe_machine())
    summary = []
    for name, (make, all_rows, all_columns) in cases.items():
        ratios = {}
        for rows, columns in itertools.product(all_rows, all_columns):
            times = measure(partial(make, rows, columns))
            shape = f"{rows} x {columns}"
            ratios[shape] = times["peer"] / times["ours"]
            print(f"{name:28}{shape:>14}{times['ours']:9.1f}{times['peer']:9.1f}{ratios[shape]:7.2f}", flush=True)
        summary.append(summarize(name, ratios))
    print(*summary, sep="\n")


if __name__ == "__main__":
    main()
