import torch
from tilepack import Scaling, doubled, scale_kernel

scale_kernel(Scaling(torch.float16, factor=0.5))
doubled(torch.empty(256, device="meta"))
