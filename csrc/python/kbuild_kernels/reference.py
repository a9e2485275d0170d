"""Each operator in plain PyTorch, on any device. The arithmetic is float64, and is rounded once."""

import torch
from torch import Tensor
from torch.nn import functional

from ._masks import BLOCK

_FP8 = torch.float8_e4m3fn
_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny


def rmsnorm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    wide = x.double()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight.double()).to(x.dtype)


def gemma_rmsnorm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return rmsnorm(x, weight.double() + 1, eps)


def fused_add_rmsnorm(x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> None:
    """The sum is rounded before it is normalised, exactly as with two separate operators."""
    residual.add_(x)
    x.copy_(rmsnorm(residual, weight, eps))


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.double()[..., : x.shape[-1] // 2], x.double()[..., x.shape[-1] // 2 :]


def silu_and_mul(x: Tensor) -> Tensor:
    gate, up = _halves(x)
    return (functional.silu(gate) * up).to(x.dtype)


def gelu_and_mul(x: Tensor) -> Tensor:
    gate, up = _halves(x)
    return (functional.gelu(gate) * up).to(x.dtype)


def gelu_tanh_and_mul(x: Tensor) -> Tensor:
    gate, up = _halves(x)
    return (functional.gelu(gate, approximate="tanh") * up).to(x.dtype)


def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, cos_sin_cache: Tensor, is_neox: bool = True
) -> None:
    cos, sin = _halves(cos_sin_cache[positions.long()].unsqueeze(-2))
    half = cos.shape[-1]
    pair = (slice(half), slice(half, 2 * half)) if is_neox else (slice(0, 2 * half, 2), slice(1, 2 * half, 2))
    for tensor in (query,) if key is None else (query, key):
        flat = tensor.dim() == positions.dim() + 1
        heads = tensor.unflatten(-1, (tensor.shape[-1] // head_size, head_size)) if flat else tensor
        x, y = (heads[..., part].to(torch.float64, copy=True) for part in pair)
        heads[..., pair[0]], heads[..., pair[1]] = x * cos - y * sin, y * cos + x * sin


def store_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
) -> None:
    used = slots[slots >= 0].long()
    for tokens, cache, scale in ((key, key_cache, key_scale), (value, value_cache, value_scale)):
        at = (used,) if cache.dim() == 3 else (used // cache.shape[1], used % cache.shape[1])
        kept = tokens[slots >= 0]
        cache[at] = _rounded(kept.double() / (1 if scale is None else scale), _FP8) if cache.dtype == _FP8 else kept


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (x.clamp(-448, 448) if dtype == _FP8 else x.round().nan_to_num().clamp(-128, 127)).to(dtype)


def _scale_for(groups: Tensor, largest: float) -> Tensor:
    """The 0 is for groups with no element."""
    return (functional.pad(groups.abs(), (0, 1)).amax(-1) / largest).float().clamp(min=_SMALLEST_SCALE)


def _quantize(x: Tensor, scale: Tensor | None, per: str, group_size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    wide, columns, largest = x.double(), x.shape[-1], 448 if dtype == _FP8 else 127
    if scale is None and per == "group":
        count = -(-columns // group_size)
        groups = functional.pad(wide, (0, -columns % group_size)).unflatten(-1, (count, group_size))
        scale = _scale_for(groups, largest)
    elif scale is None:
        scale = _scale_for(wide.flatten()[None] if per == "tensor" else wide.unsqueeze(-2), largest)
    if scale.numel() == 1:
        return _rounded(wide / scale.reshape(()), dtype), scale
    each = scale.repeat_interleave(group_size, -1)[..., :columns] if per == "group" else scale
    return _rounded(wide / each, dtype), scale


def quant_fp8(
    x: Tensor, scale: Tensor | None = None, *, per: str = "token", group_size: int = 128
) -> tuple[Tensor, Tensor]:
    return _quantize(x, scale, per, group_size, _FP8)


def quant_int8(
    x: Tensor, scale: Tensor | None = None, *, per: str = "token", group_size: int = 128
) -> tuple[Tensor, Tensor]:
    return _quantize(x, scale, per, group_size, torch.int8)


def rmsnorm_quant_fp8(
    x: Tensor, weight: Tensor, eps: float = 1e-6, scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return quant_fp8(rmsnorm(x.double(), weight, eps), scale)


def silu_and_mul_quant_fp8(
    x: Tensor, scale: Tensor | None = None, *, per: str = "token", group_size: int = 128
) -> tuple[Tensor, Tensor]:
    return quant_fp8(silu_and_mul(x.double()), scale, per=per, group_size=group_size)


def tile_fp4_blocks(blocks: Tensor) -> Tensor:
    """From a checkpoint's [rows, columns / 16] block scales to the layout that tensor cores read."""
    padded = functional.pad(blocks.float(), (0, -blocks.shape[1] % 4, 0, -blocks.shape[0] % 128))
    rows, columns = padded.shape
    return padded.view(rows // 128, 4, 32, columns // 4, 4).permute(0, 3, 2, 1, 4).reshape(rows, columns).to(_FP8)


def quant_fp4(x: Tensor, scale: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    wide = x.double().unflatten(1, (x.shape[1] // 16, 16))
    scale = _scale_for(wide.flatten()[None], 6 * 448) if scale is None else scale
    blocks = _rounded(wide.abs().amax(-1) / 6 / scale.reshape(()), _FP8)
    step = blocks.double().unsqueeze(-1) * scale.reshape(())
    steps = (wide * torch.where(step == 0, 0, 1 / step)).flatten(1)
    magnitudes = steps.new_tensor(_FP4_MAGNITUDES)
    midpoints = (magnitudes[1:] + magnitudes[:-1]) / 2
    down, up = (torch.bucketize(steps.abs(), midpoints, right=right) for right in (False, True))
    codes = torch.where(down % 2 == 0, down, up) + 8 * steps.signbit()
    return (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8), tile_fp4_blocks(blocks), scale


def fp4_values(values: Tensor, blocks: Tensor) -> Tensor:
    """What quant_fp4's first two results stand for, before the scale over all."""
    codes = torch.stack([values & 15, values >> 4], -1).flatten(1).long()
    rows, columns = blocks.shape
    plain = blocks.double().view(rows // 128, columns // 4, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(rows, columns)
    each = plain.repeat_interleave(16, 1)[: codes.shape[0], : codes.shape[1]]
    return each.new_tensor(_FP4_MAGNITUDES)[codes % 8] * (1 - codes // 8 * 2) * each


def int8_scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    product = a.double() @ b.double() * scale_a.flatten()[:, None] * scale_b.flatten()
    return (product if bias is None else product + bias).to(out_dtype)


def fp8_scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
    fast_accum: bool = False,
) -> Tensor:
    return int8_scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=out_dtype)


def fp8_blockwise_scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    (k, n), one = b.shape, scale_a.new_ones(1)
    wide_a = a.double() * scale_a.repeat_interleave(128, 1)[:, :k]
    wide_b = b.double() * scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)[:k, :n]
    return int8_scaled_mm(wide_a, wide_b, one, one, bias, out_dtype=out_dtype)


def fp4_scaled_mm(
    a: Tensor,
    b: Tensor,
    blocks_a: Tensor,
    blocks_b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    wide_a, wide_b = fp4_values(a, blocks_a), fp4_values(b.t(), blocks_b).t()
    return int8_scaled_mm(wide_a, wide_b, scale_a, scale_b, bias, out_dtype=out_dtype)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, block_mask: Tensor | None, causal: bool, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Some queries at a time, because all the scores of a long sequence would not fit."""
    (batches, heads, queries, size), keys = q.shape, k.shape[2]
    k, v = (each.double().repeat_interleave(heads // max(k.shape[1], 1), 1) for each in (k, v))
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.float32)
    columns = torch.arange(keys, device=q.device)
    for rows in torch.arange(queries, device=q.device).split(max(2**26 // max(batches * heads * keys, 1), 1)):
        scores = q[:, :, rows].double() @ k.mT * (size**-0.5 if scale is None else scale)
        if causal:
            scores.masked_fill_(columns > rows[:, None], -torch.inf)
        if block_mask is not None:
            scores.masked_fill_(~block_mask[..., rows[:, None] // BLOCK, columns // BLOCK], -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        out[:, :, rows] = ((scores - total).exp().masked_fill(total == -torch.inf, 0) @ v).to(q.dtype)
        lse[:, :, rows] = total[..., 0].float()
    return out, lse


def quantized_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    layout: str = "HND",
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """What the operator approximates: nothing is quantized here."""
    heads = {"HND": 1, "NHD": 2}[layout]
    out, lse = _attention(q.transpose(1, heads), k.transpose(1, heads), v.transpose(1, heads), None, causal, scale)
    out = out.transpose(1, heads).contiguous()
    return (out, lse) if return_lse else out


def block_sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, block_mask: Tensor, *, causal: bool = False, scale: float | None = None
) -> Tensor:
    return _attention(q, k, v, block_mask, causal, scale)[0]
