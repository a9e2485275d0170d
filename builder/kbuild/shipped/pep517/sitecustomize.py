"""Runs in every Python of a project's own build, so that folders list in order and torch sees the cell's GPUs."""

import contextlib
import functools
import importlib.machinery
import itertools
import json
import os
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

_listdir = os.listdir
_scandir = os.scandir


class SortedEntries(Iterator[Any], contextlib.AbstractContextManager[Any]):
    """Replaces os.scandir, because the file system's own order would decide the order of linking."""

    def __init__(self, path: Any = ".") -> None:
        with _scandir(path) as entries:
            self._entries = iter(sorted(entries, key=lambda entry: entry.name))

    def __next__(self) -> Any:
        return next(self._entries)

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __exit__ = close


def fake_devices(cuda: Any) -> None:
    """Make torch.cuda report one GPU for each of the cell's architectures, the oldest first."""
    with open(os.path.join(os.path.dirname(__file__), "settings.json")) as file:  # noqa: PTH118, PTH120, PTH123
        settings = json.load(file)

    def properties(device: Any = None) -> SimpleNamespace:
        number = str(device).rpartition(":")[2]
        index = int(number) if number.isdigit() else 0
        major, minor = settings["gpus"][index]
        multiprocessors, shared_memory = settings["devices"][index]
        return SimpleNamespace(
            name=f"NVIDIA sm_{major}{minor}",
            major=major,
            minor=minor,
            multi_processor_count=multiprocessors,
            shared_memory_per_block_optin=shared_memory,
            total_memory=16 << 30,
            warp_size=32,
        )

    cuda.is_available = lambda: True
    cuda.device_count = lambda: len(settings["gpus"])
    cuda.current_device = lambda: 0
    cuda.get_device_properties = properties
    cuda.get_device_capability = lambda device=None: (properties(device).major, properties(device).minor)
    cuda.get_device_name = lambda device=None: properties(device).name


class TorchImportHook:
    """Fakes the GPUs only after torch is imported, because torch itself must load as it would with no GPU."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == "torch" else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                fake_devices(module.cuda)

            spec.loader.exec_module = exec_module
        return spec


if __name__ == "sitecustomize":
    import shutil  # noqa: F401  On import it asks whether scandir takes descriptors, so it must see the real one.

    # Python 3.10's pathlib keeps listdir in a class, where a plain function would become a method.
    os.listdir = functools.partial(lambda path=".": sorted(_listdir(path)))  # type: ignore[assignment]
    os.scandir = SortedEntries  # type: ignore[assignment]
    sys.meta_path.insert(0, TorchImportHook)
    if os.environ.pop("KBUILD_NUMBER_TEMP_FILES", None):
        import tempfile

        # Backends compile in temporary folders, whose random names would reach the binaries and defeat the cache.
        tempfile._name_sequence = map(str, itertools.count())  # type: ignore[attr-defined]
