"""Timing on a GPU. The candidates take turns, so that a drifting clock touches all alike."""

import statistics
from collections.abc import Callable, Sequence

import torch

Work = Callable[[], object]
_WARM_UP = 5


def median_microseconds(work: dict[str, Work], rounds: int, *, flush: bool = True) -> dict[str, float]:
    """One call between two events, by default with L2 flushed before it."""
    filler = torch.empty(256 << 20 if flush else 0, dtype=torch.uint8, device="cuda")
    events: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in work}
    for _ in range(rounds + _WARM_UP):
        for name, function in work.items():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            filler.zero_()
            start.record()
            function()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    return {
        name: 1e3 * statistics.median(start.elapsed_time(end) for start, end in pairs[_WARM_UP:])
        for name, pairs in events.items()
    }


def replay_of(calls: Sequence[Work]) -> Work:
    """A CUDA graph, which also keeps the host's share of a call out of the time."""
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return graph.replay


def microseconds_in_graphs(work: dict[str, Sequence[Work]], rounds: int = 20) -> dict[str, float]:
    """For each of the calls of a graph, which run back to back."""
    times = median_microseconds({name: replay_of(calls) for name, calls in work.items()}, rounds, flush=False)
    return {name: times[name] / len(calls) for name, calls in work.items()}


def machine() -> str:
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
