"""Fused CUDA operators for inference, in float16, bfloat16 and float32.

Each runs on the current stream of its input's device, and `kbuild_kernels.reference` is its specification.
"""

import torch

from ._kbuild_guard import load_library

__all__ = ["fused_add_rmsnorm", "rmsnorm", "silu_and_mul"]

load_library("_C")
_ops = torch.ops.kbuild_kernels


def rmsnorm(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    """x / sqrt(mean(x²) + eps) * weight, over the last dimension."""
    return _ops.rmsnorm.default(x, weight, eps)


def fused_add_rmsnorm(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> None:
    """In place: residual += x, and then x = rmsnorm(residual, weight, eps)."""
    _ops.fused_add_rmsnorm.default(x, residual, weight, eps)


def silu_and_mul(x: torch.Tensor) -> torch.Tensor:
    """silu(first half of the last dimension) * second half."""
    return _ops.silu_and_mul.default(x)


@torch.library.register_fake("kbuild_kernels::rmsnorm")
def _rmsnorm_shape(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    return x.new_empty(x.shape)


@torch.library.register_fake("kbuild_kernels::fused_add_rmsnorm")
def _in_place(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> None:
    return None


@torch.library.register_fake("kbuild_kernels::silu_and_mul")
def _gated_shape(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], x.shape[-1] // 2))
