"""Tests of the norms, activations, rotary embedding, KV cache and quantization, over many sizes and layouts."""

import math

import kbuild_kernels as kernels
import pytest
import torch
from calls import FP8, ROWWISE_CASES, TOLERANCE, Call, fp4_experts_call, int32, quant_call, randn, scales

smoke = pytest.mark.smoke
bounded = pytest.mark.bounded
every_dtype = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
every_case = pytest.mark.parametrize("case", ROWWISE_CASES)
BF16 = torch.bfloat16


@smoke
@every_case
@every_dtype
def test_matches_reference(case, dtype):
    for hidden in (1, 7, 64, 520, 4096, 4099, 40960):
        ROWWISE_CASES[case]((37,), hidden, dtype, randn).check()


@bounded
@every_case
def test_small_sizes_and_each_power_of_two(case):
    sizes = [*range(1, 35), *(2**power + step for power in range(6, 18) for step in (-8, -1, 0, 8))]
    for index, hidden in enumerate(sizes):
        ROWWISE_CASES[case]((hidden % 5 + 1, 3), hidden, list(TOLERANCE)[index % 3], randn).check()
    for rows, hidden in ((2000, 4096), (70000, 72)):
        ROWWISE_CASES[case]((rows,), hidden, BF16, randn).check()


@smoke
@every_case
def test_empty_and_one_dimensional(case):
    for rows, hidden in (((0,), 64), ((3,), 0), ((), 64), ((2, 0, 3), 8)):
        ROWWISE_CASES[case](rows, hidden, BF16, randn).check()


@smoke
@every_case
@pytest.mark.parametrize(("before", "after"), [(8, 8), (1, 7), (0, 3)], ids=["aligned", "unaligned", "odd-stride"])
def test_rows_within_a_wider_buffer(case, before, after):
    buffers = []

    def view(*shape, dtype):
        buffers.append(randn(*shape[:-1], before + shape[-1] + after, dtype=dtype))
        return buffers[-1][..., before:-after]

    call = ROWWISE_CASES[case]((3, 5), 256, BF16, view)
    originals = [buffer.clone() for buffer in buffers]
    call.check()
    for buffer, original in zip(buffers, originals, strict=True):
        assert torch.equal(buffer[..., :before], original[..., :before])
        assert torch.equal(buffer[..., -after:], original[..., -after:])


@smoke
def test_other_layouts_are_copied_where_nothing_is_written():
    Call("rmsnorm", randn(64, 48).t(), randn(128)[::2]).check()
    Call("rmsnorm", randn(1, 64).expand(9, 64), randn(64)).check()
    Call("silu_and_mul", randn(4, 6, 64).transpose(0, 1)).check()
    Call("quant_fp8", randn(256, 9).t(), scales(2, 9).t(), per="group").check()
    Call("quant_int8", randn(1, 64).expand(9, 64), per="tensor").check()


@smoke
def test_halves_of_one_buffer_may_be_x_and_residual():
    Call("fused_add_rmsnorm", *randn(9, 256).chunk(2, dim=1), randn(128)).check()


@smoke
def test_an_input_may_lie_in_what_is_written():
    keys, values = randn(2, 3000, 8, 128)
    x, residual = randn(2, 3000, 1024)
    indices = torch.arange(2999, device="cuda")
    for call, compared in (
        (Call("store_kv_cache", keys[:-1], values[:-1], keys, values, indices + 1), slice(2, None)),
        (Call("fused_add_rmsnorm", x, residual, x[0]), slice(2)),
        (Call("rotary_embedding", indices.flip(0), x[1:], None, 128, x[:, :128]), slice(2)),
    ):
        expected = call.expected()
        torch.testing.assert_close(call.run()[compared], expected[compared], rtol=2**-7, atol=1e-3)


@smoke
@every_dtype
def test_extreme_values(dtype):
    gate = torch.tensor([-6e4, -100, -88, -20, 0, 20, 100, 6e4], dtype=dtype, device="cuda")
    for op in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "silu_and_mul_quant_fp8"):
        Call(op, torch.cat([gate, torch.ones_like(gate)])).check()
    rows = torch.stack([gate, torch.zeros_like(gate), gate.where(gate != 0, math.nan)])
    for op in ("rmsnorm", "rmsnorm_quant_fp8"):
        Call(op, rows[:2], torch.ones_like(gate)).check()
    for op in ("quant_fp8", "quant_int8"):
        Call(op, rows).check()
        Call(op, rows, scales(1)).check()
        assert getattr(kernels, op)(rows, per="tensor")[1].isnan()


@smoke
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_gelu_of_every_16_bit_number(dtype):
    """These types use a polynomial, which must hold outside the range that it was fitted on too."""
    gate = torch.arange(-(2**15), 2**15, dtype=torch.int16, device="cuda").view(dtype)
    gate = gate[gate.isfinite()]
    Call("gelu_and_mul", torch.cat([gate, torch.ones_like(gate)])).check()


@smoke
@pytest.mark.parametrize("op", ["rmsnorm", "gemma_rmsnorm", "rmsnorm_quant_fp8"])
def test_eps_is_used(op):
    Call(op, randn(4, 64) * 0.01, randn(64), eps=0.5).check()


@smoke
@pytest.mark.parametrize("op", ["quant_fp8", "quant_int8", "silu_and_mul_quant_fp8"])
@pytest.mark.parametrize("static", [False, True])
def test_any_group_size(op, static):
    for group_size in (1, 7, 32, 200, 5000, 20000):
        quant_call(op, "group", static, (5,), 12000, BF16, randn, group_size).check()


@smoke
@every_dtype
def test_quant_fp4(dtype):
    for rows, columns in ((1, 16), (37, 80), (129, 4096), (0, 64), (3, 0)):
        for scale in (None, scales(1)):
            Call("quant_fp4", randn(rows, columns, dtype=dtype), scale).check()
    Call("quant_fp4", randn(9, 70, dtype=dtype)[:, 1:65]).check()
    Call("quant_fp4", randn(9, 64, dtype=dtype) * 0).check()
    tiny = torch.zeros(1, 32, device="cuda")
    tiny[0, 0] = 1e-33
    tiny[0, 16] = 1e-38
    assert not kernels.quant_fp4(tiny)[0][0, 9:].any()


@smoke
@every_dtype
@pytest.mark.parametrize("silu_and_mul", [False, True])
def test_quant_fp4_experts(dtype, silu_and_mul):
    for counts, rows, columns in (
        ([1], 1, 16),
        ([37, 0, 5], 37, 80),
        ([129, 128], 129, 4096),
        ([], 4, 64),
        ([0], 0, 64),
    ):
        call = fp4_experts_call(counts, rows, columns, silu_and_mul, dtype)
        Call(call.op, **call.arguments | {"counts": None}).check()
        for matrix, count in zip(call.arguments["x"], counts, strict=True):
            matrix[count:] = math.nan  # Unused rows are not read.
        call.check()
    unaligned = randn(2, 9, 70, dtype=dtype)[..., 1:65]
    Call("quant_fp4_experts", unaligned, scales(4)[::2], int32([9, 0, 2, 0])[::2], silu_and_mul=silu_and_mul).check()


@smoke
@pytest.mark.parametrize("neox", [False, True])
@pytest.mark.parametrize(("size", "rotated"), [(128, 128), (128, 32), (72, 32), (128, 20), (7, 4)])
@pytest.mark.parametrize("dtype", [BF16, FP8], ids=str)
def test_rotating_and_storing_the_parts_of_a_projection(neox, size, rotated, dtype):
    positions = torch.randint(99, (6,), device="cuda")
    slots = torch.tensor([5, -1, 44, 0, 16, -7], device="cuda")
    angles = randn(99, rotated).cos()
    for query_heads, cache in ((8, angles), (0, angles.float())):
        heads = randn(6, query_heads + 4, size).split([query_heads, 2, 2], dim=1)
        caches = randn(3, 2, 2, 15, size).to(dtype).transpose(2, 3).unbind(1)
        Call("rotary_store_kv_cache", positions.int(), *heads, cache, *caches, slots, is_neox=neox).check()


@smoke
@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("value", lambda arguments: arguments["key"], "value must not share memory with query or key"),
        ("key", lambda arguments: arguments["key_cache"][0], "key must not share memory with the caches"),
        ("positions", lambda arguments: arguments["positions"][1:], "positions must have the shape of slots"),
        ("key", lambda arguments: arguments["key"].half(), "key must have the dtype and device of query"),
    ],
)
def test_bad_arguments_of_rotary_store_kv_cache(name, change, message):
    call = ROWWISE_CASES["rotary-store-neox"]((4,), 256, BF16, randn)
    call.arguments[name] = change(call.arguments)
    with pytest.raises(RuntimeError, match=f"rotary_store_kv_cache: {message}"):
        call.run()


@smoke
@pytest.mark.parametrize("neox", [False, True])
@pytest.mark.parametrize("rotated", [128, 32, 20])
def test_rotary_layouts(neox, rotated):
    positions = torch.randint(99, (11,), device="cuda")
    cache = randn(99, rotated).cos()
    for query, key in (
        randn(11, 12 * 128).split([8 * 128, 2 * 128, 2 * 128], dim=1)[:2],
        randn(11, 4, 3, 128).unbind(2)[:2],
        (randn(8, 11, 128).transpose(0, 1), randn(11, 1, 192)[..., 64:]),
        (randn(11, 3, 128), None),
    ):
        Call("rotary_embedding", positions, query, key, 128, cache, neox).check()
        Call("rotary_embedding", positions.int(), query, key, 128, cache.float(), neox).check()


@smoke
@pytest.mark.parametrize("dtype", [BF16, FP8], ids=str)
def test_cache_layouts(dtype):
    slots = torch.tensor([5, -1, 47, 0, 16, -7], device="cuda")
    for caches in (
        randn(2, 48, 4, 64).to(dtype).unbind(0),
        randn(3, 2, 16, 4, 64).to(dtype).unbind(1),
        randn(3, 2, 4, 16, 64).to(dtype).transpose(2, 3).unbind(1),
        randn(16, 3, 4, 130).to(dtype)[..., 1:129].chunk(2, dim=-1),
    ):
        Call("store_kv_cache", *randn(6, 3, 4, 64).unbind(1)[1:], *caches, slots).check()
        Call("store_kv_cache", randn(6, 64, 4).mT, randn(6, 4, 64), *caches, slots.int()).check()


@smoke
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w, index: kernels.rmsnorm(x, w[:-1]), r"weight must have shape \[64\].* BFloat16\[63\]"),
        (lambda x, w, index: kernels.rmsnorm(x, w.float()), "weight must have the dtype and device of x.* Float"),
        (lambda x, w, index: kernels.gemma_rmsnorm(x, w.cpu()), "gemma_rmsnorm: weight must .* on cpu"),
        (lambda x, w, index: kernels.rmsnorm_quant_fp8(x, w, -1.0), "eps must be finite"),
        (lambda x, w, index: kernels.rmsnorm(x.double(), w.double()), "x must be float16, bfloat16 or float32"),
        (lambda x, w, index: kernels.gelu_and_mul(x[:, :63]), "gelu_and_mul: .* must be even"),
        (lambda x, w, index: kernels.fused_add_rmsnorm(x, x[:3].clone(), w), "residual must have the shape of x"),
        (lambda x, w, index: kernels.fused_add_rmsnorm(x, x, w), "must not share memory"),
        (lambda x, w, index: kernels.fused_add_rmsnorm(x[1:], x[:-1], w), "must not share memory"),
        (lambda x, w, index: kernels.fused_add_rmsnorm(x.t(), x.clone(), w), r"x is written in place.*x\.contiguous"),
        (lambda x, w, index: kernels.fused_add_rmsnorm(x, w.clone().expand(64, 64), w), "residual is written in place"),
        (lambda x, w, index: kernels.quant_fp8(x, per="row"), "per must be 'tensor', 'token' or 'group', but is 'row'"),
        (lambda x, w, index: kernels.quant_fp8(x, per="group", group_size=0), "group_size must be positive"),
        (lambda x, w, index: kernels.quant_int8(x, w.float()), r"scale must have one element, or shape \[64, 1\]"),
        (lambda x, w, index: kernels.quant_int8(x, torch.ones(1)), "scale must be Float on the device of x"),
        (lambda x, w, index: kernels.quant_fp4(x[:, :24]), "a multiple of 16"),
        (lambda x, w, index: kernels.quant_fp4_experts(x, scales(64)), r"x must be \[experts, rows, a multiple of 16"),
        (lambda x, w, index: kernels.quant_fp4_experts(x[None], scales(2)), r"scales must have shape \[1\]"),
        (lambda x, w, index: kernels.quant_fp4_experts(x[None], scales(1), index[:1]), "counts must be Int"),
        (lambda x, w, index: kernels.silu_and_mul_quant_fp8(x, per="tensor"), "needs a scale"),
        (lambda x, w, index: kernels.rotary_embedding(index, x, x, 64, x + 0), "must not share memory"),
        (lambda x, w, index: kernels.rotary_embedding(index, x.t(), None, 64, x + 0), "query is written in place"),
        (
            lambda x, w, index: kernels.rotary_embedding(index[1:], x, None, 64, x + 0),
            "must have the shape of positions",
        ),
        (lambda x, w, index: kernels.rotary_embedding(index, x, None, 32, x + 0), "an even size up to head_size"),
        (lambda x, w, index: kernels.rotary_embedding(index, x, None, 0, x + 0), "head_size must be positive"),
        (lambda x, w, index: kernels.rotary_embedding(w, x, None, 64, x + 0), "positions must be Long"),
        (lambda x, w, index: kernels.store_kv_cache(x, x, x, x, index), "key must have the shape of slots"),
        (lambda x, w, index: kernels.store_kv_cache(*[x[:, None]] * 4, index), "must not share memory"),
        (lambda x, w, index: kernels.store_kv_cache(*[x[:, None]] * 3, x, index), r"value_cache must be .* \[1, 64\]"),
        (
            lambda x, w, index: kernels.store_kv_cache(*[x[:, None]] * 4, index, scales(1)),
            "is for a float8_e4m3fn cache",
        ),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(RuntimeError, match=message):
        call(randn(64, 64), randn(64), torch.arange(64, device="cuda"))


@every_case
def test_more_than_2_to_the_31_elements(case, plenty_of_memory):
    rows = 2**19 + 64
    call = ROWWISE_CASES[case]((rows,), 4096, BF16, randn)
    if "slots" in call.arguments:
        call.arguments["slots"] = torch.arange(rows, device="cuda") + 8
    elif "tensor" in case:
        call.arguments["x"][-1, -1] = 100

    def last_tokens(tensor):
        """Return the part of a tensor that belongs to the last 128 tokens."""
        if tensor.dim() == 4:
            return tensor[-32:]  # This is a cache, whose pages hold 4 tokens.
        return tensor[-128:] if tensor.shape[:1] == (rows,) else tensor

    before = call.map(lambda tensor: last_tokens(tensor).clone())
    results = [last_tokens(result) for result in call.run()]
    if "slots" in call.arguments:
        slots = torch.arange(128, device="cuda")
        before.arguments["slots"] = slots
        results[list(call.arguments).index("slots")] = slots
    before.assert_matches(results)
