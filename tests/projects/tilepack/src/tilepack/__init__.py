"""A package that is written for TileLang's JIT, and knows nothing of kbuild."""

from dataclasses import dataclass

import tilelang
import tilelang.language as T
import torch


@dataclass(frozen=True)
class Scaling:
    dtype: torch.dtype
    factor: float = 1.0


@tilelang.jit(pass_configs={tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True}, compile_flags=["-DNOTE='a b;c'"])
def scale_kernel(scaling, offset=None, threads=128):
    count = T.dynamic("count")
    dtype = T.dtype(scaling.dtype)

    @T.prim_func
    def scale(x: T.Tensor((count,), dtype), out: T.Tensor((count,), dtype)):
        with T.Kernel(T.ceildiv(count, threads), threads=threads) as block:
            for index in T.Parallel(threads):
                out[block * threads + index] = x[block * threads + index] * scaling.factor + (offset or 0)

    return scale


@tilelang.jit
def doubled(x):
    """This one is in the eager style, allocates its result, and has a block for each multiprocessor."""
    count = T.const("count")
    x: T.Tensor[[count], T.float32]
    out = T.empty([count], T.float32)
    blocks = torch.cuda.get_device_properties(0).multi_processor_count
    with T.Kernel(blocks, threads=32) as block:
        for index in T.serial(block, count, blocks):
            out[index] = x[index] * 2
    return out
