"""The memory-bound operators of kbuild_kernels beside a device copy and torch.compile, in one run on one GPU.

Usage, with the wheel installed: python benchmarks/kernels.py [--only NAME...]
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import kbuild_kernels as kernels
import torch
from torch import Tensor
from torch.nn import functional

from gpu_timing import machine, median_microseconds, microseconds_in_graphs

ROWS, HIDDEN, HEAD, FEW_ROWS = 16384, 4096, 128, (1, 8, 64)
FP8 = torch.float8_e4m3fn


class Case(NamedTuple):
    ours: Callable[..., object]
    peer: Callable[..., object]
    arguments: Callable[[int], tuple[Any, ...]]
    matrices: float  # The bytes that must move, in bfloat16 matrices of rows x HIDDEN.


def randn(*shape: int) -> Tensor:
    return torch.randn(*shape, dtype=torch.bfloat16, device="cuda")


def rmsnorm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, 1e-6)


def add_rmsnorm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rmsnorm(total, weight), total


def gated(activation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return activation(gate) * up


def rotary(positions: Tensor, query: Tensor, key: Tensor, size: int, cache: Tensor, neox: bool) -> list[Tensor]:
    """Not in place, for which torch.compile would add a copy."""
    cos, sin = cache[positions, None].chunk(2, dim=-1)
    pairs = [each.chunk(2, dim=-1) if neox else (each[..., ::2], each[..., 1::2]) for each in (query, key)]
    return [torch.stack([x * cos - y * sin, y * cos + x * sin], -2 if neox else -1) for x, y in pairs]


def store(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor, *scales: Tensor) -> None:
    keys[slots] = quant(key, scales[0])[0] if scales else key
    values[slots] = quant(value, scales[1])[0] if scales else value


def quant(
    x: Tensor, scale: Tensor | None = None, per: str = "token", dtype: torch.dtype = FP8
) -> tuple[Tensor, Tensor]:
    largest = 448 if dtype == FP8 else 127
    wide = (x.unflatten(-1, (-1, 128)) if per == "group" else x).float()
    if scale is None:
        scale = (wide.abs().amax(() if per == "tensor" else -1, keepdim=True) / largest).clamp(min=1e-30)
    scaled = (wide * (1 / scale)).clamp(-largest, largest)
    return (scaled if dtype == FP8 else scaled.round()).to(dtype), scale


def plain(rows: int) -> tuple[Any, ...]:
    return (randn(rows, HIDDEN),)


def weighted(rows: int) -> tuple[Any, ...]:
    return randn(rows, HIDDEN), randn(HIDDEN)


def wide(rows: int) -> tuple[Any, ...]:
    return (randn(rows, 2 * HIDDEN),)


def rotated(neox: bool, rows: int) -> tuple[Any, ...]:
    angles = randn(4096, HEAD // 2)
    heads = (randn(rows, count, HEAD) for count in (24, 8))
    return torch.randint(4096, (rows,), device="cuda"), *heads, HEAD, torch.cat([angles.cos(), angles.sin()], 1), neox


def stored(dtype: torch.dtype, rows: int) -> tuple[Any, ...]:
    key, value, *caches = (randn(rows, HIDDEN // HEAD // 2, HEAD) for _ in range(4))
    scales = [torch.full((1,), 0.01, device="cuda") for _ in range(2 if dtype == FP8 else 0)]
    return key, value, *(cache.to(dtype) for cache in caches), torch.randperm(rows, device="cuda"), *scales


def cases(ours: Any) -> dict[str, Case]:
    silu, tanh = partial(gated, functional.silu), partial(functional.gelu, approximate="tanh")
    found = {
        "rmsnorm": Case(ours.rmsnorm, rmsnorm, weighted, 2),
        "gemma_rmsnorm": Case(ours.gemma_rmsnorm, lambda x, weight: rmsnorm(x, weight + 1), weighted, 2),
        "fused_add_rmsnorm": Case(ours.fused_add_rmsnorm, add_rmsnorm, lambda rows: plain(rows) + weighted(rows), 4),
        "silu_and_mul": Case(ours.silu_and_mul, silu, wide, 3),
        "gelu_and_mul": Case(ours.gelu_and_mul, partial(gated, functional.gelu), wide, 3),
        "gelu_tanh_and_mul": Case(ours.gelu_tanh_and_mul, partial(gated, tanh), wide, 3),
        "rotary-neox": Case(ours.rotary_embedding, rotary, partial(rotated, True), 2),
        "rotary-interleaved": Case(ours.rotary_embedding, rotary, partial(rotated, False), 2),
        "store_kv_cache": Case(ours.store_kv_cache, store, partial(stored, torch.bfloat16), 2),
        "store_kv_cache-fp8": Case(ours.store_kv_cache, store, partial(stored, FP8), 1.5),
        "rmsnorm_quant_fp8": Case(ours.rmsnorm_quant_fp8, lambda x, weight: quant(rmsnorm(x, weight)), weighted, 1.5),
        "silu_and_mul_quant_fp8": Case(ours.silu_and_mul_quant_fp8, lambda x: quant(silu(x)), wide, 2.5),
    }
    for name, dtype in (("quant_fp8", FP8), ("quant_int8", torch.int8)):
        op, peer = getattr(ours, name), partial(quant, dtype=dtype)
        for per, matrices in (("token", 1.5), ("group", 1.5 + 2 / 128), ("tensor", 2.5)):
            found[f"{name}-{per}"] = Case(partial(op, per=per), partial(peer, per=per), plain, matrices)
        found[f"{name}-static"] = Case(op, peer, lambda rows: (*plain(rows), torch.full((1,), 0.03).cuda()), 1.5)
    return found


def compiled(case: Case) -> Callable[..., object]:
    torch.compiler.reset()  # Each shape gets a kernel of its own, and cases share their functions.
    return torch.compile(case.peer, dynamic=False, fullgraph=True)


def main() -> int:
    everything = cases(kernels)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=everything, default=list(everything))
    names = parser.parse_args().only

    source, copy, met = randn(ROWS, HIDDEN), randn(ROWS, HIDDEN), []
    print(f"{machine()}. Microseconds, ours / torch.compile's.")
    print(f"{'rows':24}{ROWS:>15}{'of copy':>9}", *(f"{rows:>12}" for rows in FEW_ROWS))
    for name in names:
        case = everything[name]
        both, arguments = {"ours": case.ours, "peer": compiled(case)}, case.arguments(ROWS)
        work = {who: partial(function, *arguments) for who, function in both.items()}
        times = median_microseconds(work | {"copy": lambda: copy.copy_(source)}, 100)
        share = case.matrices / 2 * times["copy"] / times["ours"]
        met.append(share >= 0.92 and times["ours"] <= 1.03 * times["peer"])
        cells = [f"{times['ours']:7.1f} /{times['peer']:6.1f}{share:9.1%}"]
        for rows in FEW_ROWS:
            arguments = case.arguments(rows)
            times = microseconds_in_graphs({who: [partial(each, *arguments)] * 100 for who, each in both.items()})
            met.append(times["ours"] <= times["peer"])
            cells.append(f"{times['ours']:5.2f} /{times['peer']:5.2f}")
        print(f"{name:23}", *cells, flush=True)
    return 0 if all(met) else 1


if __name__ == "__main__":
    raise SystemExit(main())
