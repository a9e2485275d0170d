"""Times a product on Hopper with every tiling, beside the one that the library chooses.

Usage, with the wheel installed: python benchmarks/tilings.py MODE M N K
Use it to check or refit the estimate in csrc/kernels/gemm/wgmma_tiling.cpp.
"""

import argparse
import itertools
from collections.abc import Iterator
from functools import partial

import torch

from gpu_timing import capture_graph, describe_machine, median_microseconds
from products import ours, quantized, weight

SHOWN = 12


def tilings() -> Iterator[tuple[str, list[int]]]:
    """Yield the name and the fields of each tiling."""
    sides = torch.ops.kbuild_kernels._gemm_tile_shapes()
    clusters = [(1, 1), *((0, splits) for splits in range(1, 9))]
    for (height, width), (multicast, splits) in itertools.product(zip(sides[::2], sides[1::2], strict=True), clusters):
        for blocks in (1, 2) if height == 64 else (1,):
            name = f"{height} x {width}{', multicast' * multicast}, k split {splits} ways, {blocks} blocks on an SM"
            yield name, [height, width, multicast, splits, blocks, False]
            if height == 128 and splits == 1:
                yield f"{name}, ping-pong if possible", [height, width, multicast, splits, blocks, True]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=("blockwise", "fp8-fast", "fp8", "int8"))
    for side in "mnk":
        parser.add_argument(side, type=int)
    options = parser.parse_args()
    a, scale_a = quantized(options.mode, options.m, options.k)
    b, scale_b = weight(options.mode, options.n, options.k)
    call = partial(ours(options.mode), a, b, scale_a, scale_b)
    graphs = {}
    for name, fields in (*tilings(), ("the library's choice", [])):
        torch.ops.kbuild_kernels._force_gemm_tiling(fields)
        graphs[name] = capture_graph([call])
    times = median_microseconds(graphs, 5)
    print(describe_machine())
    for rank, name in enumerate(sorted(times, key=times.__getitem__)):
        if rank < SHOWN or name == "the library's choice":
            print(f"{rank + 1:3}{times[name]:9.1f} us  {name}")


if __name__ == "__main__":
    main()
