import tilelang
import tilelang.language as T
import torch

from .sizes import THREADS


@tilelang.jit(out_idx=[-1], pass_configs={"tl.enable_fast_math": True}, compile_flags=["-DNOTE=$x;y>"])
def apply(mode, width, offset):
    """Static and symbolic sizes, a free row stride, a scalar, and a name that C++ has taken."""
    rows, pitch = T.dynamic("rows"), T.dynamic("pitch")

    @T.prim_func
    def main(
        x: T.StridedTensor((rows, width), (pitch, 1), "float32"),
        scale: T.float32,
        out: T.Tensor((rows, width), "float32"),
    ):
        with T.Kernel(rows, threads=THREADS) as row:
            for i in T.Parallel(width):
                out[row, i] = (x[row, i] if mode == "plain" else -x[row, i]) * scale + offset

    return main


def accumulate(blocks):
    """A plain builder that asks about the device, works in place, and launches in a loop."""
    assert blocks == torch.cuda.get_device_properties(0).multi_processor_count
    n = T.dynamic("n")

    @T.prim_func
    def main(total: T.Tensor((n,), "int32"), times: T.int32):
        for _ in T.serial(times):
            with T.Kernel(T.ceildiv(n, THREADS), threads=THREADS) as block:
                for i in T.Parallel(THREADS):
                    total[block * THREADS + i] += blocks

    return main


@tilelang.jit
def halves(pairs):
    """The eager style: two kernels of which the second waits, two outputs, and a size to solve for."""
    n = T.dynamic("n")
    pairs: T.Tensor[[2 * n], T.float32]
    even, odd = T.empty((n,), T.float32), T.empty((n,), T.float32)
    T.assume(n < 1000)
    with T.Kernel(n, threads=32) as at:
        even[at] = pairs[2 * at]
    with T.Kernel(n, threads=32) as at:
        T.pdl_sync()
        odd[at] = pairs[2 * at + 1] + even[at]
    return even, odd
