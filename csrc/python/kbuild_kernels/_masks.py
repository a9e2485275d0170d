"""Masks for block_sparse_attention."""

import torch
from torch import Tensor

BLOCK = 128


def streaming_mask(
    queries: int,
    keys: int | None = None,
    *,
    sink_blocks: int,
    local_blocks: int,
    device: torch.device | str | int = "cuda",
) -> Tensor:
    """Keeps the first `sink_blocks` of keys, and those fewer than `local_blocks` away from the diagonal.

    `queries` and `keys` count tokens. The window reaches both ways, and `causal=True` leaves only its past.
    """
    keys = queries if keys is None else keys
    for name, count in (
        ("queries", queries),
        ("keys", keys),
        ("sink_blocks", sink_blocks),
        ("local_blocks", local_blocks),
    ):
        if not isinstance(count, int | torch.SymInt) or count < 0:
            raise ValueError(f"streaming_mask: {name} must be a whole number and not negative, but is {count!r}")
    rows, columns = (torch.arange((tokens + BLOCK - 1) // BLOCK, device=device) for tokens in (queries, keys))
    return (columns < sink_blocks) | ((rows[:, None] - columns).abs() < local_blocks)
