"""Compares the GEMMs of kbuild_kernels with the specialists', on the shapes of real models, in one run on one GPU.

Usage: python benchmarks/products.py [--only NAME...]
It needs the wheel, DeepGEMM (sgl-deep-gemm on PyPI) and tf-kernel. DeepGEMM compiles a kernel for most shapes, so the
first run takes minutes.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from functools import partial

import kbuild_kernels as kernels
import torch
from torch import Tensor

from gpu_timing import Workload, cold_microseconds, describe_machine, summarize

# Each weight is its n and its k. The rule that chooses tiles was fitted on these, and on these numbers of rows.
WEIGHTS = {
    "DeepSeek-V3": ((2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048)),
    "Llama 70B": ((10240, 8192), (57344, 8192), (8192, 28672)),
    "Qwen2.5 7B": ((4608, 3584), (3584, 18944)),
    "FLUX": ((9216, 3072), (3072, 12288)),
    "Wan": ((13824, 5120), (5120, 13824), (1536, 8960)),
}
ROWS = (1, 16, 48, 64, 128, 200, 256, 512, 1000, 2048, 4608, 8192)
# The rule has not seen these: Llama 8B, Gemma 2 27B, Qwen3 32B, Phi-3 and Stable Diffusion 3.5.
UNSEEN_WEIGHTS = ((6144, 4096), (4096, 14336), (36864, 4608), (5120, 25600), (3072, 8192), (9728, 2432))
UNSEEN_ROWS = (5, 33, 96, 333, 777, 3000)
# Each is the batch size, m, n and k. The first six absorb the projections of DeepSeek-V3's attention.
BATCHED = (
    *((128, m, n, k) for m in (1, 64, 1000) for n, k in ((512, 128), (128, 512))),
    (16, 48, 4096, 4096), (8, 512, 7168, 2048), (24, 4608, 128, 4608), (4, 4096, 4096, 4096),
)  # fmt: skip
# Each is the number of experts, their mean number of rows, n and k, from DeepSeek-V3 and Qwen3 235B.
GROUPED = tuple(
    (experts, rows, n, k)
    for n, k in ((4096, 7168), (7168, 2048), (3072, 4096))
    for experts, rows in ((32, 16), (32, 100), (8, 1000), (4, 8192))
)
Candidates = dict[str, Workload]


def quantized(mode: str, *shape: int) -> tuple[Tensor, Tensor]:
    """Quantize normally distributed data, as real use would.

    The data matters, because a GPU at its power limit runs faster on values with fewer bits set.
    """
    quant = kernels.quant_int8 if mode == "int8" else kernels.quant_fp8
    return quant(
        torch.randn(shape, device="cuda", dtype=torch.bfloat16), per="group" if mode == "blockwise" else "token"
    )


def weight(mode: str, *shape: int) -> tuple[Tensor, Tensor]:
    """Return a weight and its scales, both transposed as our operators take them."""
    values, scales = quantized(mode, *shape)
    if mode == "blockwise":
        scales = scales[..., ::128, :].contiguous()
    return values.mT, scales.mT


def ours(mode: str) -> Callable[..., Tensor]:
    if mode.startswith("fp8"):
        return partial(kernels.fp8_scaled_mm, fast_accum=mode == "fp8-fast")
    return kernels.int8_scaled_mm if mode == "int8" else kernels.fp8_blockwise_scaled_mm


def writing_to(out: Tensor, call: Workload) -> Workload:
    def run() -> Tensor:
        call()
        return out

    return run


def column_major(scales: Tensor) -> Tensor:
    """Return the scales in the layout that DeepGEMM reads without a copy, whose columns are aligned to 16 bytes."""
    *leading, rows, columns = scales.shape
    return scales.new_empty((*leading, columns, rows + -rows % 4)).mT[..., :rows, :].copy_(scales)


def peer(mode: str, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Workload:
    if mode == "int8":
        import tf_kernel

        return partial(tf_kernel.int8_scaled_mm, a, b, scale_a, scale_b, torch.bfloat16)
    if mode == "blockwise":
        import deep_gemm

        # DeepGEMM gets its scales in the layout that it wants, and compiles a kernel for this n and k.
        out = a.new_empty((a.shape[0], b.shape[1]), dtype=torch.bfloat16)
        operands = ((a, column_major(scale_a)), (b.t(), scale_b.t()))
        return writing_to(out, partial(deep_gemm.fp8_gemm_nt, *operands, out, compiled_dims="nk"))
    return partial(torch._scaled_mm, a, b, scale_a, scale_b, out_dtype=torch.bfloat16, use_fast_accum="fast" in mode)


def assert_close(got: Tensor, want: Tensor) -> None:
    assert (got - want).float().norm() < 0.02 * want.float().norm(), "The kernel and its peer give different results."


def plain_candidates(mode: str, m: int, b: Tensor, scale_b: Tensor) -> Candidates:
    a, scale_a = quantized(mode, m, b.shape[0])
    candidates = {"ours": partial(ours(mode), a, b, scale_a, scale_b), "peer": peer(mode, a, b, scale_a, scale_b)}
    assert_close(candidates["ours"](), candidates["peer"]())
    return candidates


def batched_candidates(batches: int, m: int, n: int, k: int) -> Candidates:
    """The peer is cuBLASLt with one scale for each operand, as tf-kernel's bmm_fp8 calls it."""
    import tf_kernel

    a, _ = quantized("fp8", batches, m, k)
    b, _ = weight("fp8", batches, n, k)
    scale = torch.full((1,), 0.01, device="cuda")
    candidates = {
        "ours": partial(kernels.fp8_batched_mm, a, b, scale, scale, fast_accum=True),
        "peer": partial(tf_kernel.bmm_fp8, a, b, scale, scale, torch.bfloat16),
    }
    assert_close(candidates["ours"](), candidates["peer"]())
    return candidates


def grouped_candidates(experts: int, mean_rows: int, n: int, k: int) -> Candidates:
    """The group sizes vary by 30%. DeepGEMM runs in both of its layouts, which are prepared in advance."""
    import deep_gemm

    sizes = (mean_rows * torch.empty(experts).uniform_(0.7, 1.3)).int().cuda()
    b, scale_b = weight("blockwise", experts, n, k)
    weights = (b.mT, scale_b.mT)
    # In the masked layout each expert has the same room. In the contiguous one each has whole tiles of 128 rows.
    rows = torch.arange(-(-int(sizes.max()) // 128) * 128, device="cuda")
    a, scale_a = quantized("blockwise", experts, len(rows), k)
    used = rows < sizes[:, None]
    padded = rows < (sizes[:, None] + 127) // 128 * 128
    expert_of_row = torch.where(used, torch.arange(experts, device="cuda")[:, None], -1)[padded].int()
    masked_out = a.new_empty((experts, len(rows), n), dtype=torch.bfloat16)
    padded_out = masked_out[padded]
    candidates = {
        "ours": partial(kernels.fp8_grouped_mm, a[used], b, scale_a[used], scale_b, sizes),
        "masked": partial(
            deep_gemm.fp8_m_grouped_gemm_nt_masked, (a, column_major(scale_a)), weights, masked_out, sizes, mean_rows
        ),
        "contiguous": partial(
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous,
            (a[padded], column_major(scale_a[padded])),
            weights,
            padded_out,
            expert_of_row,
        ),
    }
    got, *_ = (call() for call in candidates.values())
    assert_close(got, masked_out[used])
    assert_close(got, padded_out[expert_of_row >= 0])
    return candidates


def measure(name: str, shape: tuple[int, ...], candidates: Candidates) -> float:
    """Print a row of the table, and return the fastest peer's time over ours."""
    times = cold_microseconds(candidates, rounds=15)
    our_time = times.pop("ours")
    peer_time = min(times.values())
    print(f"{name:10}{label(shape):>28}{our_time:9.1f}{peer_time:9.1f}{peer_time / our_time:7.2f}", flush=True)
    return peer_time / our_time


def slowdowns_with_fewer_rows(calls: dict[int, Workload]) -> Iterator[tuple[int, int, float]]:
    """Yield pairs of row counts, and the time for the smaller over that for the larger.

    The two take turns, because the GPU's clock depends on what it ran just before. Each count is compared with larger
    ones until one is clearly slower.
    """
    for fewer in calls:
        for more in (rows for rows in calls if rows > fewer):
            times = cold_microseconds({"fewer": calls[fewer], "more": calls[more]})
            slowdown = times["fewer"] / times["more"]
            yield fewer, more, slowdown
            if slowdown < 0.9:
                break


def label(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


def compare_plain(mode: str, weights: list[tuple[int, int]], all_rows: tuple[int, ...], title: str) -> Iterator[str]:
    ratios = {}
    slowdowns = {}
    for n, k in weights:
        operand = weight(mode, n, k)
        our_calls = {}
        for m in all_rows:
            candidates = plain_candidates(mode, m, *operand)
            ratios[label((m, n, k))] = measure(mode, (m, n, k), candidates)
            our_calls[m] = candidates["ours"]
        for fewer, more, slowdown in slowdowns_with_fewer_rows(our_calls):
            slowdowns[f"{label((fewer, n, k))} against {more} rows"] = slowdown
    yield summarize(f"{mode}, {title}", ratios)
    worst = max(slowdowns, key=slowdowns.__getitem__)
    yield f"  Time over that of the same product with more rows: at most {slowdowns[worst]:.3f}, at {worst}"


def compare(name: str) -> Iterator[str]:
    """Measure one operator, and yield the lines of its summary."""
    if name in ("batched", "grouped"):
        shapes, make = (BATCHED, batched_candidates) if name == "batched" else (GROUPED, grouped_candidates)
        yield summarize(name, {label(shape): measure(name, shape, make(*shape)) for shape in shapes})
        return
    yield from compare_plain(name, list(itertools.chain(*WEIGHTS.values())), ROWS, "the grid")
    yield from compare_plain(name, list(UNSEEN_WEIGHTS), UNSEEN_ROWS, "unseen shapes")


def main() -> None:
    names = ("blockwise", "fp8-fast", "fp8", "int8", "batched", "grouped")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    chosen = parser.parse_args().only
    torch.manual_seed(0)
    print(describe_machine("sgl-deep-gemm"))
    print(f"{'':10}{'m x n x k':>28}{'us':>9}{'peer us':>9}{'ratio':>7}")
    summary = [line for name in chosen for line in compare(name)]
    print(*summary, sep="\n")


if __name__ == "__main__":
    main()
