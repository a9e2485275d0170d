"""Uses kernels that the list lacks, so that TileLang compiles them with nvcc."""

import torch
from tilelang import tvm
from tilepack import Scaling, scale_kernel

with tvm.target.Target({"kind": "cuda", "arch": "sm_90a"}):
    for _ in range(2):
        kernel = scale_kernel(Scaling(torch.bfloat16), offset=1.5)
        assert scale_kernel(Scaling(torch.bfloat16), 1.5, 128).get_kernel_source() == kernel.get_kernel_source()
    assert "bfloat16" in kernel.get_kernel_source()
    scale_kernel(Scaling(torch.float16, 0.5))
