"""Each operator in plain PyTorch, on any device. The arithmetic is float64, and is rounded once."""

import torch


def rmsnorm(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    wide = x.double()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight.double()).to(x.dtype)


def fused_add_rmsnorm(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> None:
    """The sum is rounded before it is normalised, exactly as with two separate operators."""
    residual.add_(x)
    x.copy_(rmsnorm(residual, weight, eps))


def silu_and_mul(x: torch.Tensor) -> torch.Tensor:
    half, wide = x.shape[-1] // 2, x.double()
    return (torch.nn.functional.silu(wide[..., :half]) * wide[..., half:]).to(x.dtype)
