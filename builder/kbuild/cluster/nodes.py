"""Describes what a node has, and what a piece of work needs of one."""

import platform
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from kbuild.model.arch import parse_gpu, sm_name
from kbuild.model.forms import format_size
from kbuild.model.gpus import Capability
from kbuild.model.sandbox import TOOLCHAIN_MARK
from kbuild.shipped.guard import installed_gpus

_GPU_LABEL = "ray.io/accelerator-type"


class Node(Struct, frozen=True, kw_only=True):
    id: str
    name: str
    cpu: str
    cores: int
    memory: int
    gpu: Capability | None
    in_image: bool  # Whether it runs in the image of a lock, where it may have to build in place.

    def __str__(self) -> str:
        gpu = sm_name(self.gpu) if self.gpu else "no GPU"
        return f"{self.name}: {self.cpu}, {self.cores} cores, {format_size(self.memory)}, {gpu}"


class Needs(Struct, frozen=True, kw_only=True):
    cpu: str
    cores: int = 0
    memory: int = 0
    gpus: tuple[Capability, ...] | None = None  # The node must have a GPU of one of these kinds.
    is_step: bool = False  # A step of a compile is brief, so it runs in a process that Ray has kept.

    def fits(self, node: Node) -> bool:
        enough = node.cores >= self.cores and node.memory >= self.memory
        return node.cpu == self.cpu and enough and (self.gpus is None or node.gpu in self.gpus)

    def __str__(self) -> str:
        if self.gpus is not None:
            which = f"of {sm_name(self.gpus[0])}" if len(self.gpus) == 1 else "that fits"
            return f"{self.cpu} with a GPU {which}"
        return f"{self.cpu} with {self.cores} cores and {format_size(self.memory)}" if self.cores else self.cpu


def refusal(address: str) -> OSError | None:
    """Return the reason why a head's address takes no connection, or None if it takes one."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), 10).close()
    except OSError as error:
        return error
    return None


def probe_node() -> tuple[str, list[Capability], bool]:
    """This runs on each node. It lists the installed GPUs, because Ray hides them from a task that asked for none."""
    return platform.machine(), [gpu.capability for gpu in installed_gpus()[0]], Path(TOOLCHAIN_MARK).exists()


def describe(listed: Mapping[str, Any], cpu: str, installed: Sequence[Capability], in_image: bool) -> Node:
    """Ray names a node's GPU by one word of its model, which for many cards says nothing. Then the driver decides."""
    resources = listed["Resources"]
    models = [listed["Labels"].get(_GPU_LABEL, "")]
    models += [name.partition(":")[2] for name in resources if name.startswith("accelerator_type:")]
    known = [gpu for gpu in (*map(parse_gpu, models), *installed) if isinstance(gpu, tuple)]
    return Node(
        id=listed["NodeID"],
        name=listed["NodeName"],
        cpu=cpu,
        cores=int(resources.get("CPU", 0)),
        memory=int(resources.get("memory", 0)),
        gpu=known[0] if known and resources.get("GPU", 0) >= 1 else None,
        in_image=in_image,
    )
