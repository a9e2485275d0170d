"""The benchmarks with which `kbuild release --against` compares a wheel with the one before it.

They use only public operators, so that an older wheel can run them too.
"""

from functools import partial

import kbuild_kernels as kernels
import pytest
import torch


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda").to(dtype)


def scales(*shape):
    return torch.full(shape, 0.02, device="cuda")


@pytest.fixture
def measure(benchmark):
    """Time calls of an operator in a CUDA graph, so that the host's time for each launch does not count."""

    def run(op, calls, *args, **kwargs):
        if not kernels.supports(op):
            pytest.skip(f"this GPU cannot run {op}")
        call = partial(getattr(kernels, op), *args, **kwargs)
        call()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(calls):
                call()

        def replay():
            graph.replay()
            torch.cuda.synchronize()

        benchmark.pedantic(replay, rounds=25, warmup_rounds=5)

    return run


@pytest.mark.parametrize(("rows", "calls"), [(16, 400), (16384, 5)])
def test_rmsnorm(measure, rows, calls):
    measure("rmsnorm", calls, normal(rows, 8192), normal(8192))


@pytest.mark.parametrize("op", ["silu_and_mul", "quant_fp8"])
def test_rowwise(measure, op):
    measure(op, 5, normal(16384, 8192))


@pytest.mark.parametrize(("rows", "calls"), [(16, 50), (4096, 5)])
@pytest.mark.parametrize("op", ["fp8_scaled_mm", "fp8_blockwise_scaled_mm"])
def test_fp8_product(measure, op, rows, calls):
    n, k = 7168, 2048
    a, b = (normal(count, k, dtype=torch.float8_e4m3fn) for count in (rows, n))
    shapes = [(rows, k // 128), (k // 128, n // 128)] if "blockwise" in op else [(rows, 1), (1, n)]
    measure(op, calls, a, b.t(), *(scales(*shape) for shape in shapes))


def test_int8_product(measure):
    a, b = (torch.randint(-127, 128, (4096, 4096), dtype=torch.int8, device="cuda") for _ in range(2))
    measure("int8_scaled_mm", 5, a, b.t(), scales(4096, 1), scales(1, 4096))


def test_quantized_attention(measure):
    measure("quantized_attention", 2, *(normal(1, 24, 4608, 128) for _ in range(3)))


def test_block_sparse_attention(measure):
    blocks = torch.arange(4608 // 128, device="cuda")
    mask = ((blocks[:, None] - blocks).abs() < 6).expand(1, 24, -1, -1).contiguous()
    measure("block_sparse_attention", 4, *(normal(1, 24, 4608, 128) for _ in range(3)), mask)
