import kbuild_kernels as kernels
import pytest
import torch
from kbuild_kernels import reference

smoke, bounded = pytest.mark.smoke, pytest.mark.bounded
# One unit in the last place for the 16-bit types, and a few for float32.
TOLERANCE = {torch.float16: 2**-10, torch.bfloat16: 2**-7, torch.float32: 4e-6}
every_dtype = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
every_op = pytest.mark.parametrize("op", kernels.__all__)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, dtype=dtype, device="cuda") * 3


def arguments(op, rows, hidden, dtype=torch.bfloat16, make=randn):
    if op == "silu_and_mul":
        return [make(*rows, 2 * hidden, dtype=dtype)]
    matrices = [make(*rows, hidden, dtype=dtype) for _ in range(2 if op == "fused_add_rmsnorm" else 1)]
    return [*matrices, randn(hidden, dtype=dtype)]


def results(function, args):
    out = function(*args)
    return args[:2] if out is None else [out]


def expected(op, args):
    return results(getattr(reference, op), [arg.clone() for arg in args])


def assert_same(actual, wanted):
    for got, want in zip(actual, wanted, strict=True):
        torch.testing.assert_close(got, want, rtol=TOLERANCE[want.dtype], atol=1e-6)


def check(op, args):
    wanted = expected(op, args)
    # The allocator hands this block out next, so an element that is never written shows as NaN.
    torch.full_like(wanted[0], torch.nan)
    assert_same(results(getattr(kernels, op), args), wanted)


@smoke
@every_op
@every_dtype
@pytest.mark.parametrize("hidden", [1, 7, 64, 520, 4096, 4099, 40960])
def test_matches_reference(op, dtype, hidden):
    check(op, arguments(op, (37,), hidden, dtype))


@bounded
@every_op
@every_dtype
def test_every_small_size_and_each_power_of_two(op, dtype):
    for hidden in [*range(1, 140), *(2**power + step for power in range(8, 18) for step in (-8, -1, 0, 8))]:
        check(op, arguments(op, (hidden % 5 + 1, 3), hidden, dtype))


@smoke
@every_op
@pytest.mark.parametrize(("rows", "hidden"), [((0,), 64), ((3,), 0), ((), 64), ((2, 0, 3), 8)])
def test_empty_and_one_dimensional(op, rows, hidden):
    check(op, arguments(op, rows, hidden))


@smoke
@every_op
@pytest.mark.parametrize(("before", "after"), [(8, 8), (1, 7), (0, 3)], ids=["aligned", "unaligned", "odd-stride"])
def test_rows_within_a_wider_buffer(op, before, after):
    buffers = []

    def view(*shape, dtype):
        buffers.append(randn(*shape[:-1], before + shape[-1] + after, dtype=dtype))
        return buffers[-1][..., before:-after]

    args = arguments(op, (3, 5), 256, make=view)
    originals = [buffer.clone() for buffer in buffers]
    check(op, args)
    for buffer, original in zip(buffers, originals, strict=True):
        assert torch.equal(buffer[..., :before], original[..., :before])
        assert torch.equal(buffer[..., -after:], original[..., -after:])


@smoke
def test_other_layouts_are_copied_where_nothing_is_written():
    check("rmsnorm", [randn(64, 48).t(), randn(128)[::2]])
    check("rmsnorm", [randn(1, 64).expand(9, 64), randn(64)])
    check("silu_and_mul", [randn(4, 6, 64).transpose(0, 1)])


@smoke
def test_halves_of_one_buffer_may_be_x_and_residual():
    check("fused_add_rmsnorm", [*randn(9, 256).chunk(2, dim=1), randn(128)])


@smoke
@every_dtype
def test_extreme_values(dtype):
    gate = torch.tensor([-6e4, -100, -88, -20, 0, 20, 100, 6e4], dtype=dtype, device="cuda")
    check("silu_and_mul", [torch.cat([gate, torch.ones_like(gate)])])
    check("rmsnorm", [torch.stack([gate, torch.zeros_like(gate)]), torch.ones_like(gate)])


@smoke
def test_eps_is_used():
    x, weight = randn(4, 64) * 0.01, randn(64)
    assert_same([kernels.rmsnorm(x, weight, eps=0.5)], [reference.rmsnorm(x, weight, 0.5)])


@smoke
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: kernels.rmsnorm(x, w[:-1]), r"weight must have shape \[64\].* BFloat16\[63\]"),
        (lambda x, w: kernels.rmsnorm(x, w.float()), "weight must have the dtype and device of x.* Float"),
        (lambda x, w: kernels.rmsnorm(x, w.cpu()), "weight must have the dtype and device of x.* on cpu"),
        (lambda x, w: kernels.rmsnorm(x, w, -1.0), "eps must be finite"),
        (lambda x, w: kernels.rmsnorm(x.double(), w.double()), "x must be float16, bfloat16 or float32"),
        (lambda x, w: kernels.silu_and_mul(x[:, :63]), "must be even"),
        (lambda x, w: kernels.fused_add_rmsnorm(x, x[:3].clone(), w), "residual must have the shape of x"),
        (lambda x, w: kernels.fused_add_rmsnorm(x, x, w), "must not share memory"),
        (lambda x, w: kernels.fused_add_rmsnorm(x[1:], x[:-1], w), "must not share memory"),
        (
            lambda x, w: kernels.fused_add_rmsnorm(x.t(), x.clone(), w),
            r"x is written in place.*x\.contiguous",
        ),
        (
            lambda x, w: kernels.fused_add_rmsnorm(x, w.clone().expand(64, 64), w),
            "residual is written in place",
        ),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(RuntimeError, match=message):
        call(randn(64, 64), randn(64))


@smoke
@every_op
def test_runs_on_the_callers_stream_and_in_a_graph(op):
    args, fresh = (arguments(op, (16,), 1024) for _ in range(2))
    check(op, args)
    graph = torch.cuda.CUDAGraph()
    # Capture sees only its own stream, so a launch on any other would be missing from the replay.
    with torch.cuda.graph(graph):
        out = results(getattr(kernels, op), args)
    for arg, new in zip(args, fresh, strict=True):
        arg.copy_(new)
    graph.replay()
    assert_same(out, expected(op, fresh))


@smoke
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_op
def test_runs_on_the_inputs_device(op):
    check(op, [arg.to("cuda:1") for arg in arguments(op, (16,), 1024)])
    assert torch.cuda.current_device() == 0


@bounded
@every_op
def test_torch_compile(op):
    args = arguments(op, (16,), 1024)
    wanted = expected(op, args)
    assert_same(results(torch.compile(getattr(kernels, op), fullgraph=True, backend="aot_eager"), args), wanted)


@every_op
def test_more_than_2_to_the_31_elements(op):
    if torch.cuda.mem_get_info()[0] < 30 << 30:
        pytest.skip("needs 30 GB of GPU memory")
    args = arguments(op, (2**19 + 64,), 4096)
    wanted = expected(op, [arg[-128:] if arg.dim() == 2 else arg for arg in args])
    assert_same([out[-128:] for out in results(getattr(kernels, op), args)], wanted)
