"""One build of torch."""

import re

from msgspec import Struct


class TorchBuild(Struct, frozen=True):
    version: str  # With its local label, such as 2.11.0+cu130.
    cuda: str | None

    @property
    def release(self) -> str:
        return self.version.partition("+")[0]


class TorchSymbols(Struct, frozen=True):
    build: TorchBuild
    exports: frozenset[str]
    libraries: frozenset[str]


def torch_build(version_py: str) -> TorchBuild:
    """From the text of `torch/version.py`."""

    def value(name: str) -> str | None:
        match = re.search(rf"""^{name}\b[^=\n]*= *['"]([^'"\n]+)['"]""", version_py, re.M)
        return match[1] if match else None

    return TorchBuild(value("__version__") or "0", value("cuda"))
