"""Makes torch and TileLang describe the GPU that a kernel is built for, on a machine that has none."""

from types import SimpleNamespace
from typing import Any

import tilelang
import torch
from tilelang.carver.arch.driver import cuda_driver

_RESERVED_SHARED_MEMORY = 1024  # The driver keeps this many bytes for each block.
# These are values of cudaDeviceAttr.
_MOST_THREADS = 1
_MOST_REGISTERS = 12
_SM_COUNT = 16
_SHARED_MEMORY_PER_SM = 81
_SHARED_MEMORY_PER_BLOCK = 97


class Device(SimpleNamespace):
    """GPUs of one architecture differ in their number of multiprocessors, so this notes whether that was asked for."""

    was_asked_for_sm_count = False

    @property
    def multi_processor_count(self) -> int:
        self.was_asked_for_sm_count = True
        return int(self.sm_count)


def fake_device(facts: dict[str, Any]) -> Device:
    """A factory may ask torch or TileLang's driver module about the GPU. Both then give the recipe's facts."""
    major, minor = divmod(int(facts["arch"].rstrip("af")), 10)
    per_multiprocessor = facts["shared_memory"] + _RESERVED_SHARED_MEMORY
    device = Device(
        name=f"NVIDIA sm_{major}{minor}",
        major=major,
        minor=minor,
        sm_count=facts["sm_count"],
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=facts["shared_memory"],
        shared_memory_per_multiprocessor=per_multiprocessor,
        warp_size=32,
    )
    attributes = {
        _MOST_THREADS: 1024,
        _MOST_REGISTERS: 65536,
        _SHARED_MEMORY_PER_SM: per_multiprocessor,
        _SHARED_MEMORY_PER_BLOCK: facts["shared_memory"],
    }

    def get_device_attribute(attr: int, device_id: int = 0) -> int:
        return device.multi_processor_count if attr == _SM_COUNT else int(attributes.get(attr, 0))

    torch.cuda.get_device_properties = lambda *_, **__: device
    torch.cuda.get_device_capability = lambda *_, **__: (major, minor)
    torch.cuda.get_device_name = lambda *_, **__: device.name
    torch.cuda.current_device = lambda: 0
    for module in (cuda_driver, tilelang.carver.arch.driver):
        module.get_device_attribute = get_device_attribute
        module.get_cuda_device_properties = torch.cuda.get_device_properties
    return device
