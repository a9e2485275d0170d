"""Tests of the scaled GEMMs."""

import random

import kbuild_kernels as kernels
import pytest
import torch
from calls import FP8, GEMM_MODES, Call, batched_call, gemm_call, grouped_call, operand, randn, with_poisoned_outputs

smoke = pytest.mark.smoke
bounded = pytest.mark.bounded
every_mode = pytest.mark.parametrize("mode", GEMM_MODES)
# These shapes lie on both sides of each tile size and of each choice between kernels. Some have more tiles than the GPU
# has SMs.
SHAPES = [
    (1, 1, 16), (7, 72, 144), (16, 256, 4096), (17, 333, 1040), (33, 64, 8320), (64, 9000, 272),
    (65, 8, 16), (128, 130, 128), (256, 384, 1168), (300, 1001, 400), (2048, 2040, 144), (2100, 4000, 656),
]  # fmt: skip


def small_integers(op, rows, k):
    if "fp4" in op:
        return operand(op, rows, k)
    return torch.randint(-2, 3, (rows, k), device="cuda").float().to(FP8 if "fp8" in op else torch.int8)


def powers_of_two(*shape):
    return 2.0 ** torch.randint(-2, 1, shape, device="cuda")


# With these inputs no sum is rounded, so a single lost or misplaced product shows.
EXACT = {"dtype": torch.float16, "make": small_integers, "scale": powers_of_two}


def assert_exact(call):
    torch.testing.assert_close(with_poisoned_outputs(call.require_support().run), call.expected(), rtol=0, atol=0)


def check_exactly(mode, *shape):
    assert_exact(gemm_call(mode, *shape, bias=False, **EXACT))


def hopper_tiles():
    sides = torch.ops.kbuild_kernels._gemm_tile_shapes()
    return list(zip(sides[::2], sides[1::2], strict=True))


@pytest.fixture
def force_tiling():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper's kernel has these tilings")
    yield torch.ops.kbuild_kernels._force_gemm_tiling
    torch.ops.kbuild_kernels._force_gemm_tiling([])


@bounded
@pytest.mark.parametrize("mode", ["fp8", "fp8-fast", "fp8_blockwise", "int8"])
@pytest.mark.parametrize("tile", hopper_tiles(), ids=str)
def test_every_tiling(mode, tile, force_tiling):
    """The shapes give a block many tiles or one, fewer k-tiles than stages or more, and partial tiles on each side."""
    shapes = [(5, 333, 3344), (41, 1000, 1424), (100, 544, 2560), (2100, 4032, 144), (1100, 5001, 1536)]
    shapes += [(2900, 6008, 256), (390, 264, 1280)]
    calls = [gemm_call(mode, *shape, bias=False, **EXACT) for shape in shapes]
    for call in calls[1::2]:
        call.arguments["bias"] = powers_of_two(call.arguments["b"].shape[1]).half()
    if mode == "fp8_blockwise":
        calls.append(grouped_call([130, 0, 1, 64, 700, 255], 1152, 400, spare_rows=140, **EXACT))
    elif "fp8" in mode:
        calls.append(batched_call(5, 150, 328, 1040, fast_accum="fast" in mode, **EXACT))
    expected = [call.require_support().expected()[0] for call in calls]
    # Each tuple is whether b is multicast, the splits of k, the blocks on an SM, and whether to ping-pong if possible.
    most_blocks = 2 if tile[0] == 64 else 1
    unsplit = [(0, 1, 1, 0), (0, 1, most_blocks, 1), (1, 1, most_blocks, 0), (1, 1, 1, 1)]
    for uses in (*unsplit, (0, 2, 1, 0), (0, 3, most_blocks, 0), (0, 8, 1, 0)):
        force_tiling([*tile, *uses])
        for call, want in zip(calls, expected, strict=True):
            assert torch.equal(with_poisoned_outputs(call.run)[0], want), f"{uses} fails on {call.op} {want.shape}."


@smoke
@pytest.mark.parametrize("fast_accum", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1, 16),
        (3, 7, 333, 1040),
        (128, 16, 512, 128),
        (5, 300, 264, 400),
        (0, 4, 8, 16),
        (2, 0, 8, 16),
        (2, 4, 8, 0),
    ],
    ids=str,
)
def test_batched(shape, fast_accum):
    assert_exact(batched_call(*shape, fast_accum=fast_accum, **EXACT))
    batched_call(*shape, fast_accum=fast_accum).check()


@smoke
def test_batched_layouts_and_scales():
    call = batched_call(3, 70, 72, 144)
    arguments = call.arguments
    for change in (
        {"a": operand("fp8", 70, 3 * 144).view(70, 3, 144).transpose(0, 1)},
        {"a": operand("fp8", 3 * 144, 70).view(3, 144, 70).mT},
        {name: arguments[name][:1].expand_as(arguments[name]) for name in ("a", "scale_b")},
        {name: arguments[name][:1].expand_as(arguments[name]) for name in ("b", "scale_a")},
        {"scale_a": arguments["scale_a"][:, :1], "scale_b": arguments["scale_b"][:1]},
        {"scale_a": arguments["scale_a"][0, 0, 0], "scale_b": arguments["scale_b"][0, 0, :1]},
    ):
        Call(call.op, **arguments | change).check()


GROUP_SIZES = {
    "one": [1],
    "none": [],
    "all empty": [0, 0, 0],
    "whole tiles": [128, 256, 128],
    "ragged": [0, 1, 127, 129, 0, 1000, 63, 0],
    "decoding": [index * 7 % 5 for index in range(256)],
    "the most": [index % 3 for index in range(1024)],
}


@smoke
@pytest.mark.parametrize("sizes", GROUP_SIZES)
@pytest.mark.parametrize(("n", "k", "spare_rows"), [(256, 256, 0), (333, 1168, 200)])
def test_grouped(sizes, n, k, spare_rows):
    assert_exact(grouped_call(GROUP_SIZES[sizes], n, k, spare_rows=spare_rows, **EXACT))
    grouped_call(GROUP_SIZES[sizes], n, k, spare_rows=spare_rows).check()


@smoke
def test_a_graph_follows_the_group_sizes_and_ignores_the_rows_after_them():
    call = grouped_call([100, 100, 100], 264, 400).require_support()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call.run()
    call.arguments["group_sizes"].copy_(torch.tensor([0, 250, 7]))
    call.arguments["scale_a"][257:] = torch.nan
    graph.replay()
    call.assert_matches(results)


@smoke
@pytest.mark.parametrize(
    ("op", "name", "change", "message"),
    [
        ("batched", "b", lambda b: b[1:], r"must be \[batch, m, k\] and \[batch, k, n\]"),
        ("batched", "b", lambda b: b.contiguous(), r"columns of b must be dense.* weight\.mT"),
        ("batched", "scale_a", lambda scale: scale[:, 0, 0], r"scale_a must have one element, or shape \[2, 32, 1\]"),
        ("grouped", "b", lambda b: b[0], r"must be \[m, k\] and \[groups, k, n\]"),
        ("grouped", "scale_b", lambda scale: scale[0], r"scale_b must have shape \[2, 2, 1\]"),
        ("grouped", "group_sizes", lambda sizes: sizes.cpu(), "group_sizes must be Int on the device of a"),
        ("grouped", "group_sizes", lambda sizes: sizes[1:], r"group_sizes must have shape \[2\]"),
    ],
)
def test_bad_arguments_of_stacked_products(op, name, change, message):
    call = batched_call(2, 32, 48, 256) if op == "batched" else grouped_call([3, 4], 48, 256)
    call.arguments[name] = change(call.arguments[name])
    with pytest.raises(RuntimeError, match=message):
        call.run()


@smoke
def test_too_many_groups_are_refused():
    with pytest.raises(RuntimeError, match="at most 1024 groups, but b has 1025"):
        grouped_call([1] * 1025, 8, 16).run()


@smoke
@every_mode
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_matches_reference(mode, shape):
    check_exactly(mode, *shape)
    for dtype in (torch.bfloat16, torch.float16):
        gemm_call(mode, *shape, dtype).check()


@bounded
@every_mode
def test_random_shapes(mode):
    rng = random.Random(0)
    for _ in range(80):
        m, n, k = (int(2 ** rng.uniform(0, max_log2)) for max_log2 in (12, 13, 8))
        check_exactly(mode, m, rng.choice([n, 8 * (n // 8 + 1)]), 16 * k)


@bounded
@every_mode
@pytest.mark.parametrize("shape", [(16, 4096, 14336), (4096, 4096, 4096)], ids=str)
def test_the_same_bits_every_time(mode, shape):
    call = gemm_call(mode, *shape).require_support()
    first = call.run()
    call.assert_matches(first)
    assert all(torch.equal(call.run()[0], first[0]) for _ in range(20))


@smoke
@every_mode
def test_empty(mode):
    for shape in ((0, 64, 64), (5, 0, 64), (5, 64, 0)):
        for bias in (False, True):
            gemm_call(mode, *shape, bias=bias).check()


@smoke
@every_mode
@pytest.mark.parametrize("m", [9, 200])
def test_layouts(mode, m):
    def inside_wider_rows(op, rows, k):
        return operand(op, rows, k + 48)[:, 16:-32]

    call = gemm_call(mode, m, 264, 400, make=inside_wider_rows)
    call.check()
    arguments = call.arguments
    k = 400
    for change in (
        {"a": operand(call.op, m, k + 3)[:, 3:]},
        {"a": operand(call.op, k, m).t()},
        {"a": operand(call.op, 1, k).expand(m, k)},
        {"bias": randn(600)[1:529:2]},
        {name: torch.stack([arguments[name].t()] * 2, -1)[..., 0].t() for name in ("scale_a", "scale_b")},
    ):
        Call(call.op, **arguments | change).check()
    if "blockwise" not in mode:
        Call(call.op, **arguments | {"scale_a": arguments["scale_a"][0, 0], "scale_b": arguments["scale_b"][0]}).check()
        Call(
            call.op, **arguments | {"scale_a": arguments["scale_a"][:, 0], "scale_b": arguments["scale_b"][0, :1]}
        ).check()


@smoke
@pytest.mark.parametrize("m", [8, 130])
def test_a_long_sum_of_positive_terms_loses_nothing(m):
    """With fast_accum, Hopper and Ada would drop the low bits of each term, and this sum would come out too small."""
    call = gemm_call("fp8", m, 128, 65536, bias=False, make=lambda op, rows, k: randn(rows, k).abs().to(FP8))
    call.check()


@smoke
@pytest.mark.parametrize("m", [1, 65])
def test_int8_sums_are_exact_beyond_what_a_float_holds(m):
    rising = torch.randint(100, 128, (8192, 4096), dtype=torch.int8, device="cuda")
    weight = torch.cat([rising, -rising.flip(1)], 1)
    one = torch.ones(1, device="cuda")
    assert not kernels.int8_scaled_mm(weight.new_full((m, 8192), 127), weight.t(), one, one).any()


@smoke
def test_the_longest_int8_sum():
    def lowest(op, rows, k):
        return torch.full((rows, k), -128, dtype=torch.int8, device="cuda")

    gemm_call("int8", 70, 8, 131056, make=lowest).check()
    with pytest.raises(RuntimeError, match="could overflow"):
        gemm_call("int8", 70, 8, 131072, make=lowest).run()


@smoke
@pytest.mark.parametrize(("kind", "error"), [("fp8", 0.05), ("int8", 0.02), ("fp4", 0.15)])
def test_quantizers_feed_their_gemms(kind, error):
    if not kernels.supports(f"{kind}_scaled_mm"):
        pytest.skip(f"this GPU cannot run {kind}_scaled_mm")
    x = randn(100, 512)
    weight = randn(300, 512)
    quantize = getattr(kernels, f"quant_{kind}")
    a, *scales_a = quantize(x)
    b, *scales_b = quantize(weight)
    all_scales = [scale for pair in zip(scales_a, scales_b, strict=True) for scale in pair]
    out = getattr(kernels, f"{kind}_scaled_mm")(a, b.t(), *all_scales)
    exact = x.double() @ weight.double().t()
    assert (out - exact).norm() < error * exact.norm()


@smoke
@pytest.mark.parametrize(
    ("mode", "name", "change", "message"),
    [
        ("fp8", "a", lambda a: a.float(), "a must be Float8_e4m3fn"),
        ("fp8", "a", lambda a: a[:, :32], r"must be \[m, k\] and \[k, n\]"),
        ("int8", "b", lambda b: b.contiguous(), r"columns of b must be dense.* weight\.t\(\)"),
        ("int8", "b", lambda b: b.cpu(), "b must have the dtype and device of a"),
        ("int8", "scale_a", lambda scale: scale[1:], "one for each of the 32 rows of a"),
        ("int8", "scale_b", lambda scale: scale.half(), "scale_b must be Float"),
        ("int8", "bias", lambda bias: bias.half(), "bias must be BFloat16"),
        ("int8", "bias", lambda bias: bias[1:], r"bias must have shape \[48\]"),
        ("int8", "out_dtype", lambda _: torch.float32, "out_dtype must be float16 or bfloat16"),
        ("fp8_blockwise", "scale_b", lambda scale: scale.t(), r"scale_b must have shape \[2, 1\]"),
        ("fp4", "blocks_a", lambda blocks: blocks[:32], r"as quant_fp4 returns it.* \[128, 32\]"),
    ],
)
def test_bad_arguments(mode, name, change, message):
    call = gemm_call(mode, 32, 48, 256)
    call.arguments[name] = change(call.arguments[name])
    with pytest.raises(RuntimeError, match=message):
        call.run()


@smoke
def test_an_odd_k_is_refused():
    with pytest.raises(RuntimeError, match="k must be a multiple of 16 bytes, but is 24: pad"):
        gemm_call("int8", 8, 8, 24).run()


@every_mode
@pytest.mark.parametrize("shape", [(2**19 + 128, 4104, 4096), (8, 2**19 + 128, 4096), (72, 2**19 + 128, 4096)], ids=str)
def test_more_than_2_to_the_31_elements(mode, shape, plenty_of_memory):
    """Compare only the last tile, whose offsets are the largest, because the whole reference would not fit."""
    gemm_call(mode, 1, 1, 16).require_support()
    call = gemm_call(mode, *shape)
    m, n, _ = shape
    row, column = (max(0, side - 1) // 128 * 128 for side in (m, n))
    arguments = dict(call.arguments)
    for name, first in (("a", row), ("scale_a", row), ("blocks_a", row), ("blocks_b", column), ("bias", column)):
        if name in arguments:
            arguments[name] = arguments[name][first:]
    arguments["b"] = arguments["b"][:, column:]
    first_scale = column // 128 if "blockwise" in mode else column
    arguments["scale_b"] = arguments["scale_b"][:, first_scale:]
    Call(call.op, **arguments).assert_matches([call.run()[0][row:, column:]])
