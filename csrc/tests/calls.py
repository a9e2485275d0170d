"""A call of every operator in each of its modes, and the comparison with its reference."""

import inspect
from functools import partial

import kbuild_kernels as kernels
import pytest
import torch
from kbuild_kernels import reference

FP8 = torch.float8_e4m3fn
# One unit in the last place for the 16-bit types, and a few for float32.
TOLERANCE = {torch.float16: 2**-10, torch.bfloat16: 2**-7, torch.float32: 4e-6}


def randn(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda").normal_(std=3)


def scales(*shape):
    return torch.empty(shape, device="cuda").uniform_(0.01, 0.1)


def poisoned(function, *args, **kwargs):
    """In this mode PyTorch fills new tensors with NaN, or their largest integer."""
    torch.use_deterministic_algorithms(True)
    try:
        return function(*args, **kwargs)
    finally:
        torch.use_deterministic_algorithms(False)


class Call:
    def __init__(self, op, *args, **kwargs):
        self.op = op
        self.arguments = inspect.signature(getattr(kernels, op)).bind(*args, **kwargs).arguments

    def map(self, change):
        return Call(self.op, **{name: change(v) if torch.is_tensor(v) else v for name, v in self.arguments.items()})

    def tensors(self):
        return [value for value in self.arguments.values() if torch.is_tensor(value)]

    def run(self, function=None):
        """The results, or all tensors where the operator works in place."""
        out = (function or getattr(kernels, self.op))(**self.arguments)
        return self.tensors() if out is None else [out] if torch.is_tensor(out) else list(out)

    def expected(self, **changes):
        return Call(self.op, **self.map(torch.clone).arguments | changes).run(getattr(reference, self.op))

    def require_support(self):
        if not kernels.supports(self.op):
            pytest.skip(f"this GPU cannot run {self.op}")
        return self

    def check(self):
        before = self.require_support().map(torch.clone)
        before.assert_gives(poisoned(self.run))

    def assert_gives(self, results):
        wanted = self.expected()
        assert [(each.shape, each.dtype) for each in results] == [(each.shape, each.dtype) for each in wanted]
        if "attention" in self.op:
            return self.assert_attends(results, wanted)
        if "quant" in self.op:
            torch.testing.assert_close(results[-1], wanted[-1], rtol=2e-5, atol=0, equal_nan=True)
            return self.assert_fp4(results, wanted) if "fp4" in self.op else self.assert_rounded(*results)
        for got, want in zip(results, wanted, strict=True):
            if self.op == "store_kv_cache" or not want.is_floating_point():
                assert torch.equal(got.double(), want.double())
            else:
                torch.testing.assert_close(got, want, rtol=TOLERANCE[want.dtype], atol=self.cancellation(want))
        return None

    def cancellation(self, want):
        """Where terms cancel, the error follows their size and not the result's."""
        if self.op.endswith("_mm") and want.numel():
            share = 3e-2 if self.arguments.get("fast_accum") else 3e-3 if "fp8" in self.op else 1e-5
            return share * want.double().square().mean().sqrt().item()
        return 1e-5 if self.op in ("gelu_and_mul", "rotary_embedding") else 1e-6

    def assert_attends(self, results, wanted):
        """Row by row, so that a single wrong one shows. In 8 bits a row is off by about 4%."""
        got, want = results[0].double(), wanted[0].double()
        share = 0.12 if "quantized" in self.op else 2 * TOLERANCE[wanted[0].dtype]
        error, size = (got - want).norm(dim=-1), want.norm(dim=-1)
        assert (right := error <= share * size).all(), (
            f"off by {(error / size)[~right][:5]} at {(~right).nonzero()[:5]}"
        )
        assert error.norm() <= share / 2 * size.norm()
        torch.testing.assert_close(results[1:], wanted[1:], rtol=0, atol=0.08)

    def assert_rounded(self, values, scale):
        """A value may round either way only within 1e-4 of a tie."""
        one, other = (self.expected(scale=scale * factor)[0].float() for factor in (1 - 1e-4, 1 + 1e-4))
        got = values.float()
        right = (torch.minimum(one, other) <= got) & (got <= torch.maximum(one, other)) | got.isnan() & one.isnan()
        assert right.all(), f"wrong at {(~right).nonzero()[:5].tolist()}"

    def assert_fp4(self, results, wanted):
        """A tie in a block's scale changes all its values, so those are held to the reference's error."""
        torch.testing.assert_close(results[1].float(), wanted[1].float(), rtol=2**-3, atol=2**-9)
        got, want = (reference.fp4_values(*each[:2]) * each[2] - self.arguments["x"] for each in (results, wanted))
        assert got.norm() <= 1.01 * want.norm()


def norm(op, rows, hidden, dtype, make, **kwargs):
    matrices = [make(*rows, hidden, dtype=dtype) for _ in range(2 if op == "fused_add_rmsnorm" else 1)]
    return Call(op, *matrices, randn(hidden, dtype=dtype), **kwargs)


def gated(op, rows, hidden, dtype, make):
    return Call(op, make(*rows, 2 * hidden, dtype=dtype))


def quantized(op, per, static, rows, hidden, dtype, make, group_size=128):
    groups = -(-hidden // group_size) if per == "group" else 1
    scale = (scales(1) if per == "tensor" else scales(*rows, groups)) if static else None
    if op == "rmsnorm_quant_fp8":
        return norm(op, rows, hidden, dtype, make, scale=scale)
    x = make(*rows, 2 * hidden if "mul" in op else hidden, dtype=dtype)
    return Call(op, x, scale, per=per, group_size=group_size)


def head_size(hidden):
    return next((size for size in (128, 104, 64, 6, 2) if hidden % size == 0), hidden)


def rotary(neox, rows, hidden, dtype, make):
    hidden += hidden % 2
    size, positions = head_size(hidden), torch.randint(50, rows, device="cuda")
    query, key = (make(*rows, hidden, dtype=dtype) for _ in range(2))
    return Call("rotary_embedding", positions, query, key, size, randn(50, size, dtype=dtype).cos(), neox)


def stored(fp8, rows, hidden, dtype, make):
    heads, tokens = (hidden // head_size(hidden), head_size(hidden)), torch.Size(rows).numel()
    key, value = (make(*rows, hidden, dtype=dtype).unflatten(-1, heads) for _ in range(2))
    caches = [randn(tokens // 4 + 2, 4, *heads).to(FP8 if fp8 else dtype) for _ in range(2)]
    slots = torch.randperm(tokens + 3, device="cuda")[:tokens].view(rows) - 1
    both = [torch.tensor(scale, device="cuda") for scale in (2**-6, 0.5)] if fp8 else []  # Exact, and one saturates.
    return Call("store_kv_cache", key, value, *caches, slots, *both)


def operand(op, rows, k):
    if "fp8" in op:
        return randn(rows, k).to(FP8)
    return torch.randint(256, (rows, k), dtype=torch.uint8, device="cuda").view(
        torch.uint8 if "4" in op else torch.int8
    )


def product(mode, m, n, k, dtype=torch.bfloat16, bias=True, make=operand, scale=scales):
    """`k` is in bytes."""
    op, steps = f"{mode.removesuffix('-fast')}_scaled_mm", -(-k // 128)
    both = (scale(m, steps), scale(steps, -(-n // 128))) if "blockwise" in op else (scale(m, 1), scale(1, n))
    if mode == "fp4":
        both = (*(reference.tile_fp4_blocks(scale(rows, k // 8)) for rows in (m, n)), *both)
    options = {"fast_accum": True} if "fast" in mode else {}
    last = randn(n, dtype=dtype) if bias else None
    return Call(op, make(op, m, k), make(op, n, k).t(), *both, last, out_dtype=dtype, **options)


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device="cuda")


def some_blocks(queries, keys, *leading, share=0.6):
    return torch.rand(*leading, -(-queries // 128), -(-keys // 128), device="cuda") < share


def attention(op, queries, keys, size=128, dtype=torch.bfloat16, heads=(2, 4, 2), make=normal, **options):
    """`heads` is the batch, the heads of q, and those of k."""
    shapes = ((heads[1], queries), (heads[2], keys), (heads[2], keys))
    order = -1 if options.get("layout") == "NHD" else 1
    if op == "block_sparse_attention":
        options.setdefault("block_mask", some_blocks(queries, keys, *heads[:2]))
    else:
        options.setdefault("return_lse", True)
    return Call(op, *(make(heads[0], *shape[::order], size, dtype=dtype) for shape in shapes), **options)


ATTENTIONS = ("quantized_attention", "block_sparse_attention")
PRODUCTS = ("fp8", "fp8-fast", "fp8_blockwise", "int8", "fp4")
_WAYS = [(per, static) for per in ("tensor", "token", "group") for static in (False, True)]
_QUANTIZED = {
    "quant_fp8": _WAYS,
    "quant_int8": _WAYS,
    "silu_and_mul_quant_fp8": _WAYS[1:],
    "rmsnorm_quant_fp8": _WAYS[1:4],
}
ROWWISE = {
    **{op: partial(norm, op) for op in ("rmsnorm", "gemma_rmsnorm", "fused_add_rmsnorm")},
    **{op: partial(gated, op) for op in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul")},
    **{f"rotary-{style}": partial(rotary, style == "neox") for style in ("neox", "interleaved")},
    **{f"store-{kind}": partial(stored, kind == "fp8") for kind in ("same", "fp8")},
    **{
        f"{op}-{per}{'-static' * static}": partial(quantized, op, per, static)
        for op, ways in _QUANTIZED.items()
        for per, static in ways
    },
}
EVERY = {
    **{name: partial(case, (16,), 1024, torch.bfloat16, randn) for name, case in ROWWISE.items()},
    **{f"{mode}-{m}": partial(product, mode, m, 264, 1040) for mode in PRODUCTS for m in (16, 200)},
    "quant_fp4": lambda: Call("quant_fp4", randn(16, 1024)),
    **{op: partial(attention, op, 300, 400, causal=True) for op in ATTENTIONS},
}
