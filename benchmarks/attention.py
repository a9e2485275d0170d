"""The attention of kbuild_kernels beside cuDNN and FlexAttention, in one run on one GPU.

Usage, with the wheel installed: python benchmarks/attention.py [--chart docs/attention.svg]
"""

import argparse
import itertools
import timeit
from functools import partial
from pathlib import Path

import kbuild_kernels as kernels
import torch
from kbuild_kernels import reference
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import cosine_similarity, scaled_dot_product_attention

from gpu_timing import Work, machine, median_microseconds, replay_of

HEADS, BLOCK, ROUNDS = 32, 128, 20
LENGTHS = (1024, 2048, 4096, 8192, 16384, 32768)
KINDS = tuple(itertools.product((128, 64), (False, True)))
Rates = dict[tuple[str, int, bool], list[tuple[float, float]]]

torch._dynamo.config.recompile_limit = 100  # Past it, the peer would run uncompiled.


def inputs(tokens: int, size: int, heads: int = HEADS, dtype: torch.dtype = torch.bfloat16) -> list[Tensor]:
    return [torch.randn(1, heads, tokens, size, dtype=dtype, device="cuda") for _ in range(3)]


def cudnn(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(q, k, v, is_causal=causal)


def random_blocks(tokens: int, share: float, causal: bool) -> Tensor:
    """Each head's own choice. A row keeps its diagonal block, and in all that share of those that it can see."""
    blocks = tokens // BLOCK
    visible = torch.ones(blocks, blocks, dtype=torch.bool, device="cuda").tril(0 if causal else blocks)
    luck = (torch.rand(1, HEADS, blocks, blocks, device="cuda") + ~visible - torch.eye(blocks, device="cuda")).argsort()
    return luck.argsort() < (share * visible.sum(-1, keepdim=True)).ceil()


def flex(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, causal: bool, mode: str | None = None) -> Work:
    """Its lists are made beforehand, and only a causal diagonal is masked within."""

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        return blocks.sum(-1).int(), blocks.int().argsort(descending=True, stable=True).int()

    diagonal = mask & torch.eye(mask.shape[-1], dtype=torch.bool, device="cuda") & causal
    blocks = BlockMask.from_kv_blocks(
        *listed(diagonal), *listed(mask & ~diagonal), mask_mod=is_past if causal else None
    )
    return partial(torch.compile(flex_attention, dynamic=False, mode=mode), q, k, v, block_mask=blocks)


def is_past(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return key <= query


def compare(label: str, ours: Work, peer: Work, blocks: float, size: int) -> tuple[float, float]:
    assert cosine(ours(), peer()) > 0.998, "the two do not compute the same"
    own, other = median_microseconds({"ours": replay_of([ours]), "peer": replay_of([peer])}, ROUNDS).values()
    work = 4e-6 * blocks * BLOCK**2 * size
    print(f"{label:44}{own:9.1f}{other:9.1f}{work / own:9.0f}{work / other:7.0f}{other / own:7.2f}", flush=True)
    return work / own, work / other


def quantized(tokens: int, size: int, causal: bool) -> tuple[float, float]:
    q, k, v = inputs(tokens, size)
    ours, peer = partial(kernels.quantized_attention, q, k, v, causal=causal), partial(cudnn, q, k, v, causal)
    blocks = HEADS * (tokens / BLOCK) ** 2 / (1 + causal)
    return compare(f"quantized {tokens} x {size}{' causal' * causal}", ours, peer, blocks, size)


def sparse(tokens: int, size: int, causal: bool, share: float = 0.25, mode: str | None = None) -> tuple[float, float]:
    (q, k, v), mask = inputs(tokens, size), random_blocks(tokens, share, causal)
    ours = partial(kernels.block_sparse_attention, q, k, v, mask, causal=causal)
    blocks = mask.sum().item() - causal * HEADS * tokens / BLOCK / 2
    kept = mask.sum().item() / torch.ones_like(mask).tril(0 if causal else tokens).sum().item()
    label = f"sparse {tokens} x {size}{' causal' * causal}, {kept:.1%}{', peer autotuned' * bool(mode)}"
    return compare(label, ours, flex(q, k, v, mask, causal, mode), blocks, size)


def host_time() -> None:
    """What the graphs above leave out."""
    (q, k, v), mask = inputs(BLOCK, 128), random_blocks(BLOCK, 1, False)
    for call in (partial(kernels.quantized_attention, q, k, v), partial(kernels.block_sparse_attention, q, k, v, mask)):
        print(f"{call.func.__name__}: {1e4 * min(timeit.repeat(call, number=100)):.0f} us on the host")


def cosine(one: Tensor, other: Tensor) -> float:
    return cosine_similarity(one.double().flatten(), other.double().flatten(), dim=0).item()


def accuracy() -> None:
    print("the lowest cosine and largest error of lse, over dtypes, head sizes, causal and not")
    for tokens, offsets in itertools.product((1024, 8192, 32768), (0, 30)):
        found = []
        for (size, causal), dtype in itertools.product(KINDS, (torch.float16, torch.bfloat16)):
            q, k, v = inputs(tokens, size, 2, dtype)
            k += offsets * torch.randn_like(k[:, :, :1])
            got, lse = kernels.quantized_attention(q, k, v, causal=causal, return_lse=True)
            want, wanted_lse = reference.quantized_attention(q.float(), k, v, causal=causal, return_lse=True)
            found.append((cosine(got, want), (lse - wanted_lse).abs().max().item()))
        lowest, highest = torch.tensor(found).aminmax(dim=0)
        print(f"{tokens:6} tokens, offsets {offsets:2}: {lowest[0]:.5f} {highest[1]:.3f}")

    print("the sparse operator's largest and mean error, over that of scaled_dot_product_attention")
    for (size, causal), dtype in itertools.product(KINDS, (torch.float16, torch.bfloat16)):
        (q, k, v), mask = inputs(4096, size, dtype=dtype), random_blocks(4096, 0.25, causal)
        tokens = mask.repeat_interleave(BLOCK, 2).repeat_interleave(BLOCK, 3).tril(0 if causal else 4096)
        want = reference.block_sparse_attention(q.double(), k, v, mask, causal=causal)
        ours = (kernels.block_sparse_attention(q, k, v, mask, causal=causal) - want).abs()
        theirs = (scaled_dot_product_attention(q, k, v, tokens) - want).abs()
        print(f"{dtype} {size}{' causal' * causal}: {ours.max() / theirs.max():.2f} {ours.mean() / theirs.mean():.2f}")


def draw(rates: Rates, path: Path) -> None:
    import matplotlib as mpl
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 5.5), layout="constrained")
    panels = figure.subplots(2, len(KINDS), sharex=True, sharey=True)
    for panel, ((op, size, causal), pairs) in zip(panels.flat, rates.items(), strict=True):
        names = (f"{op}_attention", "cuDNN" if op == "quantized" else "FlexAttention")
        for name, line, colour in zip(names, zip(*pairs, strict=True), ("#0b63b6", "#888888"), strict=True):
            panel.plot([f"{tokens // 1024}K" for tokens in LENGTHS], line, "o-", color=colour, label=name, markersize=4)
        panel.set_title(f"Head size {size}{', causal' * causal}", size=10)
        panel.grid(axis="y", alpha=0.3)
    for first in panels[:, 0]:
        first.set(ylabel="TFLOP/s", ylim=(0, None))
    for last in panels[:, -1]:
        last.legend(loc="upper left", fontsize=9)
    figure.supxlabel(f"Tokens, with {HEADS} heads in bfloat16. The lower row keeps 25% of blocks. {machine()}", size=10)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "attention"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path, help="an SVG file to write, which needs matplotlib")
    chart = parser.parse_args().chart
    torch.manual_seed(0)
    print(f"{machine()}, cuDNN {torch.backends.cudnn.version()}")
    print(f"{'':44}{'us':>9}{'peer us':>9}{'TFLOP/s':>9}{'peer':>7}{'ratio':>7}")
    rates = {
        (op, *kind): [measure(tokens, *kind) for tokens in LENGTHS]
        for op, measure in (("quantized", quantized), ("block_sparse", sparse))
        for kind in KINDS
    }
    for share in (1 / 16, 1 / 8, 1 / 2, 1):
        sparse(16384, 128, False, share)
    sparse(16384, 128, False, mode="max-autotune-no-cudagraphs")
    host_time()
    accuracy()
    if chart:
        draw(rates, chart)


if __name__ == "__main__":
    main()
