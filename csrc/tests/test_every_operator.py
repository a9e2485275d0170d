"""What holds for all operators: streams, graphs, devices, torch.compile, and GPUs that cannot run them."""

import importlib.metadata
import re
from concurrent.futures import ThreadPoolExecutor

import kbuild_kernels as kernels
import pytest
import torch
from calls import EVERY, FP8, poisoned, randn

smoke, bounded = pytest.mark.smoke, pytest.mark.bounded
every_case = pytest.mark.parametrize("case", EVERY)


def assert_identical(results, others):
    for one, other in zip(results, others, strict=True):
        assert torch.equal(one.double(), other.double())


@smoke
def test_the_cases_cover_every_operator_and_outputs_are_poisoned():
    assert {make().op for make in EVERY.values()} == set(kernels.OPERATORS)
    for dtype in (torch.bfloat16, FP8):
        assert poisoned(randn(1).new_empty, 64, dtype=dtype).float().isnan().all()


@smoke
@every_case
def test_runs_on_the_callers_stream_and_in_a_graph(case):
    call, fresh = EVERY[case]().require_support(), EVERY[case]()
    graph = torch.cuda.CUDAGraph()
    # Capture sees only its own stream, so a launch on any other would be missing from the replay.
    with torch.cuda.graph(graph):
        results = call.run()
    for tensor, new in zip(call.tensors(), fresh.tensors(), strict=True):
        tensor.copy_(new)
    graph.replay()
    fresh.assert_gives(results)


@smoke
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_case
def test_runs_on_the_inputs_device(case):
    EVERY[case]().map(lambda tensor: tensor.to("cuda:1")).check()
    assert torch.cuda.current_device() == 0


@smoke
@pytest.mark.parametrize("case", ["rmsnorm", "int8-16", "int8-200", "block_sparse_attention"])
def test_runs_in_a_new_thread(case):
    call = EVERY[case]()
    call.run()  # Leaves memory with the allocator, so that nothing gives the thread a context first.
    with ThreadPoolExecutor(1) as pool:
        call.assert_gives(pool.submit(call.run).result())


@smoke
@every_case
def test_supports_tells_what_is_refused(case):
    call = EVERY[case]()
    if kernels.supports(call.op):
        return call.check()
    with pytest.raises(RuntimeError, match=rf"{call.op}: {re.escape(torch.cuda.get_device_name())} .* needs sm_\d+"):
        call.run()
    return None


@smoke
def test_this_wheel_supports_what_its_code_should():
    """So that a refusal cannot pass as a skip."""
    label = importlib.metadata.version("kbuild-kernels")
    major, minor = torch.cuda.get_device_capability()
    arch = 80 if "ampereonhopper" in label else 89 if "adaonhopper" in label else 10 * major + minor
    needs = {op: 100 if "fp4" in op else 89 if re.match("fp8_", op) else 80 for op in kernels.OPERATORS}
    assert {op: kernels.supports(op) for op in needs} == {op: arch >= first for op, first in needs.items()}
    assert kernels.supports("rmsnorm", 0)
    assert not kernels.supports("rmsnorm", "cpu")


@bounded
@every_case
def test_torch_compile_and_the_shapes_that_it_is_told(case):
    call = EVERY[case]().require_support()
    before = call.map(torch.clone)
    torch.compiler.reset()
    results = call.run(torch.compile(getattr(kernels, call.op), fullgraph=True, backend="aot_eager"))
    before.assert_gives(results)
    told = call.map(lambda tensor: tensor.to("meta")).run()
    assert [(each.shape, each.dtype) for each in told] == [(each.shape, each.dtype) for each in results]


def layer(x, residual, norm, weight, scale, positions, angles, cache):
    kernels.fused_add_rmsnorm(x, residual, norm)
    assert kernels.supports("int8_scaled_mm")
    values, found = kernels.quant_int8(x)
    q, k, v = (each.view(-1, 4, 64) for each in kernels.int8_scaled_mm(values, weight.t(), found, scale).chunk(3, 1))
    kernels.rotary_embedding(positions, q, k, 64, angles)
    kernels.store_kv_cache(k, v, cache[0], cache[1], positions)
    return (*kernels.silu_and_mul_quant_fp8(q.flatten(1), per="group"), x, residual, cache)


def layer_arguments(tokens):
    torch.manual_seed(0)
    weight, scale = kernels.quant_int8(randn(768, 512))
    rest = (torch.randperm(300, device="cuda")[:tokens], randn(300, 64).cos(), randn(2, 300, 4, 64))
    return randn(tokens, 512), randn(tokens, 512), randn(512), weight, scale, *rest


def test_a_layer_through_inductor_with_any_number_of_tokens():
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True)
    for tokens in (5, 200, 33):  # From the second on, their number is symbolic.
        assert_identical(compiled(*layer_arguments(tokens)), layer(*layer_arguments(tokens)))


@bounded
@pytest.mark.parametrize("tokens", [3, 200])
def test_a_kernel_that_starts_early_waits_for_its_inputs(tokens):
    """In a graph nothing lies between the kernels, and each starts before the last has ended."""

    def chain(x, weight, scale, pause):
        for _ in range(20):
            for step in (
                lambda x: kernels.quant_int8(x, per="tensor"),
                lambda x: kernels.int8_scaled_mm(x[0], weight.t(), x[1], scale),
                kernels.gelu_and_mul,
                lambda x: kernels.rmsnorm(x, norm),
            ):
                x = step(x)
                pause()
        return [x]

    norm, graph = randn(2048), torch.cuda.CUDAGraph()
    arguments = (randn(tokens, 2048), *kernels.quant_int8(randn(4096, 2048)))
    wanted = chain(*arguments, torch.cuda.synchronize)
    with torch.cuda.graph(graph):
        results = chain(*arguments, lambda: None)
    for _ in range(20):
        graph.replay()
        assert_identical(results, wanted)
