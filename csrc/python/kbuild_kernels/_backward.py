"""Attention stands in for a function that has gradients, so a backward pass must fail and not skip it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor


def _remember(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.shapes = [tensor.shape for tensor in inputs[:3]]


def _refuse(name: str, ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    refuse = torch.ops.kbuild_kernels.refuse_backward.default
    refusals = [refuse(gradient, gradient.new_empty(()).expand(shape), name) for shape in ctx.shapes]
    return (*refusals, *[None] * (len(ctx.needs_input_grad) - len(refusals)))


def register() -> None:
    for name in ("quantized_attention", "block_sparse_attention"):
        torch.library.register_autograd(f"kbuild_kernels::{name}", partial(_refuse, name), setup_context=_remember)
