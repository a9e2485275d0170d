"""Finds the kernels that began to spill, lost occupancy or disappeared between two wheels."""

import re
from collections.abc import Iterable, Iterator

from kbuild.model.arch import capability_of
from kbuild.model.changes import Change
from kbuild.model.gpus import Capability
from kbuild.model.kernels import Kernel, Resources

# CUB and Thrust put their version and the list of architectures into a namespace's name.
_VERSIONED_NAMESPACE = re.compile(r"\b(?:CUB|THRUST|_V)_\d+\w*::")
# Any edit moves a few spills about, so a kernel that already spilled must spill this much more to count as worse.
_NOTABLE_GROWTH = 1.25

# A group holds the instances of one template for one kind of GPU, by their names.
Groups = dict[tuple[Capability, str], dict[str, Kernel]]


def kernel_changes(old: Iterable[Kernel], new: Iterable[Kernel]) -> Iterator[Change]:
    before = _grouped(old)
    after = _grouped(new)
    gpus = {gpu for gpu, _ in after}
    for key, instances in sorted(before.items()):
        if key[0] in gpus:  # An architecture that is gone altogether is one change, and not one for each kernel.
            yield from _template_changes(instances, after.get(key, {}))


def _grouped(kernels: Iterable[Kernel]) -> Groups:
    """Overloads and copies in several files share a name, and the one that uses the most stands for them."""
    groups: Groups = {}
    for kernel in sorted(kernels, key=lambda kernel: (_spills(kernel), -(kernel.occupancy or 0))):
        name = _VERSIONED_NAMESPACE.sub("", kernel.short_name)
        if not kernel.is_placeholder:
            groups.setdefault((capability_of(kernel.arch), name.partition("<")[0]), {})[name] = kernel
    return groups


def _template_changes(before: dict[str, Kernel], after: dict[str, Kernel]) -> Iterator[Change]:
    for name in sorted(before.keys() & after.keys()):
        yield from _resource_changes([before[name]], after[name])
    gone = [before[name] for name in sorted(before.keys() - after.keys())]
    added = [after[name] for name in sorted(after.keys() - before.keys())]
    if not gone:
        return
    # When a template's arguments change, its new instances cannot be paired with the old ones that they replace.
    for kernel in added:
        yield from _resource_changes(gone, kernel)
    is_replaced = len(added) >= len(gone)
    for kernel in gone:
        if is_replaced:
            yield Change("kernel", "changed", _label(kernel), new="other template arguments")
        else:
            yield Change("kernel", "lost", _label(kernel), regression="kernel")


def _resource_changes(old: list[Kernel], new: Kernel) -> Iterator[Change]:
    """Compare a kernel with the worst of those that it may have replaced."""
    if all(_used(kernel).spills is not None for kernel in (*old, new)):
        measure = _spills
        what = "spills"
    else:
        measure = _stack
        what = "stack or spills"
    before = max(map(measure, old))
    after = measure(new)
    if after > before * _NOTABLE_GROWTH:
        old_text = f"{before:,} B of {what}" if before else f"no {what}"
        yield Change("kernel", "grew", _label(new), old_text, f"{after:,} B of {what}", regression="spill")
    fewest = min(old, key=lambda kernel: kernel.occupancy or 0)
    if (new.occupancy or 0) < (fewest.occupancy or 0):
        was = _occupancy_text(fewest)
        yield Change("kernel", "lowered", _label(new), was, _occupancy_text(new), regression="occupancy")


def _used(kernel: Kernel) -> Resources:
    assert kernel.resources, "only SASS is compared"
    return kernel.resources


def _spills(kernel: Kernel) -> int:
    return _used(kernel).spills or 0


def _stack(kernel: Kernel) -> int:
    return _used(kernel).stack


def _label(kernel: Kernel) -> str:
    return f"{kernel.short_name} for sm_{kernel.arch}"


def _occupancy_text(kernel: Kernel) -> str:
    used = _used(kernel)
    return f"{kernel.occupancy} warps ({used.registers} registers, {used.shared_memory:,} B shared)"
