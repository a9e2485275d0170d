import importlib.util

import pytest
import tiles  # noqa: F401
import torch

ops = torch.ops.tiles
MINUS = 'minus "?\\'


def rows(count, width=256):
    return torch.randn(count, width, device="cuda")


@pytest.mark.cpu
def test_tilelang_is_not_needed():
    assert importlib.util.find_spec("tilelang") is None


@pytest.mark.cpu
def test_schemas():
    assert [str(op.default._schema) for op in (ops.apply, ops.accumulate, ops.halves)] == [
        "tiles::apply(Tensor x, float scale, str mode) -> Tensor",
        "tiles::accumulate(Tensor(a0!) total, SymInt times) -> ()",
        "tiles::halves(Tensor pairs) -> (Tensor, Tensor)",
    ]


@pytest.mark.cpu
def test_a_number_reaches_the_binding():
    with pytest.raises(RuntimeError, match="total must be on a CUDA device"):
        ops.accumulate(torch.zeros(1, dtype=torch.int32), 3)


@pytest.mark.cpu
def test_shapes_stay_symbolic_under_torch_compile():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    both = torch.compile(
        lambda x: ops.halves(ops.apply(x, 2.0, MINUS)[:, 0].clone()), backend=backend, dynamic=True, fullgraph=True
    )
    for count in (10, 30):
        assert [each.shape for each in both(torch.empty(count, 256, device="meta"))] == [(count // 2,)] * 2
    assert len(graphs) == 1
    with pytest.raises(RuntimeError, match="rows, 256"):
        ops.apply(torch.empty(2, 8, device="meta"), 1.0, "plain")


@pytest.mark.smoke
def test_results():
    for x in (rows(0), rows(1), rows(77), rows(5, 300)[:, 3:259]):
        torch.testing.assert_close(ops.apply(x, 2.0, "plain"), 2 * x + 0.5)
        torch.testing.assert_close(ops.apply(x, scale=2.0, mode=MINUS), -2 * x + 0.5)
    pairs = torch.randn(200, device="cuda")
    torch.testing.assert_close(ops.halves(pairs), (pairs[::2], pairs[::2] + pairs[1::2]))
    total = torch.zeros(1000, device="cuda", dtype=torch.int32)
    ops.accumulate(total, 3)
    assert total.tolist() == [3 * (114 if torch.cuda.get_device_capability() == (9, 0) else total[0] // 3)] * 1000


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("call", "need"),
    [
        (lambda: ops.apply(rows(2, 128), 1.0, "plain"), r"x.size\(1\) == 256"),
        (lambda: ops.apply(rows(2).half(), 1.0, "plain"), "2-D float32"),
        (lambda: ops.apply(rows(2)[0], 1.0, "plain"), "2-D float32"),
        (lambda: ops.apply(rows(256).T, 1.0, "plain"), "strides"),
        (lambda: ops.apply(rows(2), 1.0, "other"), "(?s)mode='plain'.*mode='minus"),
        (lambda: ops.apply(rows(2).cpu(), 1.0, "plain"), "CUDA device"),
        (lambda: ops.halves(rows(1, 7)[0]), r"pairs.size\(0\) =="),
        (lambda: ops.halves(rows(1, 2000)[0]), "n < 1000"),
        (lambda: ops.accumulate(rows(1)[0].int(), 1 << 31), "times to fit int32"),
    ],
)
def test_what_does_not_fit_is_refused(call, need):
    with pytest.raises(RuntimeError, match=need):
        call()


@pytest.mark.smoke
@pytest.mark.parametrize("own_stream", [False, True])
def test_no_stale_read_after_a_slow_kernel(own_stream):
    x, results = rows(1), []
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for value in range(20):
            ops.slow_fill(x, value)
            results.append(ops.apply(x, 1.0, "plain"))
    torch.cuda.synchronize()
    assert [each.unique().tolist() for each in results] == [[value + 0.5] for value in range(20)]


@pytest.mark.smoke
def test_cuda_graphs():
    x, graph = rows(4), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        even, odd = ops.halves(ops.apply(x, 3.0, "plain").view(-1))
    x.fill_(1)
    graph.replay()
    assert (even.unique().tolist(), odd.unique().tolist()) == ([3.5], [7])


@pytest.mark.bounded
def test_torch_compile():
    def work(x, total):
        ops.accumulate(total, 1)
        return ops.halves(ops.apply(x + 1, 2.0, "plain").view(-1))[1] + total[0]

    compiled = torch.compile(work, fullgraph=True, dynamic=True)
    for count in (2, 5):
        x, totals = rows(count), [torch.zeros(9, device="cuda", dtype=torch.int32) for _ in range(2)]
        torch.testing.assert_close((compiled(x, totals[0]), totals[0]), (work(x, totals[1]), totals[1]))
    torch.library.opcheck(ops.apply, (rows(3), 2.0, "plain"))
    torch.library.opcheck(ops.accumulate, (totals[0], 2))
