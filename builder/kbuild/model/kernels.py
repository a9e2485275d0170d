"""What a cubin says about each of its kernels, and the occupancy that follows from it."""

import re

from msgspec import Struct

from kbuild.model.arch import capability_of
from kbuild.model.gpus import device_facts, resident_warps

_WARP = 32
_USUAL_BLOCK = 256  # A kernel without launch bounds is taken to run in blocks of this many threads.
# A multiprocessor has four register files, and gives a warp its registers in multiples of 256.
_REGISTER_FILES = 4
_REGISTERS_PER_FILE = 16384
_REGISTER_UNIT = 256
_RESERVED_SHARED_MEMORY = 1024  # The system takes this much for each block, from sm_80 on.
# nvcc names the second kind of private namespace after hashes, which may change when the kernel does not.
_PRIVATE_NAMESPACE = re.compile(r"(?:\(anonymous namespace\)|_INTERNAL_\w+)::")


class Resources(Struct, frozen=True, kw_only=True):
    """What a kernel takes of a multiprocessor. All sizes are in bytes."""

    registers: int
    stack: int
    # As in the output of `ptxas -v`, these add up the sizes of the instructions that spill and refill registers.
    # They are None if the kernel has a stack, and its compiler was too old to mark those instructions.
    spill_stores: int | None
    spill_loads: int | None
    shared_memory: int  # This is the static part. From sm_90 on, it includes what the system reserves.
    max_threads: int | None  # Its launch bounds allow this many threads in a block.

    @property
    def spills(self) -> int | None:
        if self.spill_stores is None or self.spill_loads is None:
            return None
        return self.spill_stores + self.spill_loads


class Kernel(Struct, frozen=True, kw_only=True):
    """One kernel, compiled for one architecture."""

    name: str  # This is the C++ name, with its parameters.
    symbol: str
    member: str
    source: str  # This is empty if the fatbin does not name its source file.
    arch: str
    resources: Resources | None  # This is None for PTX, which gets its registers only when the driver compiles it.
    occupancy: int | None = None  # The registers and the static shared memory let this many warps be resident.

    @property
    def short_name(self) -> str:
        return short_name(self.name)

    @property
    def is_placeholder(self) -> bool:
        """CUB adds an empty kernel to each file, only to ask for its attributes."""
        return re.match(r"cub::.*EmptyKernel<", self.short_name) is not None

    @property
    def origin(self) -> str:
        return self.source or self.member


def short_name(signature: str) -> str:
    """Drop the return type, the parameters and private namespaces from a kernel's C++ name."""
    name = _PRIVATE_NAMESPACE.sub("", signature).removeprefix("void ")
    if not name.endswith(")"):
        return name
    depth = 0
    for position in reversed(range(len(name))):
        depth += {")": 1, "(": -1}.get(name[position], 0)
        if depth == 0:
            return name[:position]
    return name


def occupancy(resources: Resources, arch: str) -> int:
    """Return the most warps that one multiprocessor can hold. Dynamic shared memory is not known, and can lower it."""
    gpu = capability_of(arch)
    units = -(-max(resources.registers, 1) * _WARP // _REGISTER_UNIT)
    warps = min(_REGISTER_FILES * (_REGISTERS_PER_FILE // (units * _REGISTER_UNIT)), resident_warps(gpu))
    warps_per_block = -(-(resources.max_threads or _USUAL_BLOCK) // _WARP)
    blocks = warps // warps_per_block
    if resources.shared_memory:
        reserved = _RESERVED_SHARED_MEMORY if gpu >= (8, 0) else 0
        per_block = resources.shared_memory + (reserved if gpu < (9, 0) else 0)
        blocks = min(blocks, (device_facts(gpu)[1] + reserved) // per_block)
    return blocks * warps_per_block
