"""What a node has, and what a piece of work needs of one."""

import platform
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from kbuild.model.arch import parse_gpu, sm_name
from kbuild.model.forms import format_size
from kbuild.model.gpus import Capability
from kbuild.shipped.guard import installed_gpus

_GPU_LABEL = "ray.io/accelerator-type"


class Node(Struct, frozen=True, kw_only=True):
    id: str
    name: str
    cpu: str
    cores: int
    memory: int
    gpu: Capability | None

    def __str__(self) -> str:
        gpu = sm_name(self.gpu) if self.gpu else "no GPU"
        return f"{self.name}: {self.cpu}, {self.cores} cores, {format_size(self.memory)}, {gpu}"


class Needs(Struct, frozen=True, kw_only=True):
    cpu: str
    cores: int = 0
    memory: int = 0
    gpus: tuple[Capability, ...] | None = None  # Any one of them.

    def fits(self, node: Node) -> bool:
        enough = node.cores >= self.cores and node.memory >= self.memory
        return node.cpu == self.cpu and enough and (self.gpus is None or node.gpu in self.gpus)

    def __str__(self) -> str:
        if self.gpus is not None:
            return (
                f"{self.cpu} with a GPU of {sm_name(self.gpus[0])}"
                if len(self.gpus) == 1
                else f"{self.cpu} with a GPU that fits"
            )
        return f"{self.cpu} with {self.cores} cores and {format_size(self.memory)}" if self.cores else self.cpu


def look_around() -> tuple[str, list[Capability]]:
    """Runs on each node. Ray hides the GPUs from a task that asked for none, so these are all that are installed."""
    return platform.machine(), [gpu.capability for gpu in installed_gpus()[0]]


def describe(listed: Mapping[str, Any], cpu: str, installed: Sequence[Capability]) -> Node:
    """Ray names a node's GPU by one word of its model, which for many cards says nothing. Then the driver decides."""
    resources = listed["Resources"]
    words = [listed["Labels"].get(_GPU_LABEL, "")]
    words += [name.partition(":")[2] for name in resources if name.startswith("accelerator_type:")]
    known = [gpu for gpu in (*map(parse_gpu, words), *installed) if isinstance(gpu, tuple)]
    return Node(
        id=listed["NodeID"],
        name=listed["NodeName"],
        cpu=cpu,
        cores=int(resources.get("CPU", 0)),
        memory=int(resources.get("memory", 0)),
        gpu=known[0] if known and resources.get("GPU", 0) >= 1 else None,
    )
