"""Makes an installed package run the Python files of its project. `kbuild develop` generated this module.

A module keeps its installed place as its `__file__`, so that it finds its compiled libraries as it does in the wheel.
Only its code comes from the project.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

# The last lines of the module fill this in. "modules" has the project's file for each installed one, and
# "guarded" lists the packages that import the guard first.
PROJECT: dict[str, Any] = {}
_SITE = os.path.dirname(__file__)


class Loader(SourceFileLoader):
    def __init__(self, name: str, installed: str, source: str) -> None:
        super().__init__(name, installed)
        self._source = SourceFileLoader(name, source)

    def get_code(self, fullname: str) -> CodeType | None:
        self._refresh_installed_copy()
        return self._source.get_code(fullname)

    def exec_module(self, module: ModuleType) -> None:
        if self.name in PROJECT["guarded"]:
            importlib.import_module(f"{self.name}._kbuild_guard")
        super().exec_module(module)

    def _refresh_installed_copy(self) -> None:
        """`inspect` reads the source of a class from `__file__`."""
        with contextlib.suppress(OSError):
            text = self.get_data(self._source.path)
            if text != self.get_data(self.path):
                partial = f"{self.path}.{os.getpid()}"
                with open(partial, "wb") as file:
                    file.write(text)
                os.replace(partial, self.path)


class Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        stem = name.replace(".", "/")
        file = next((file for file in (f"{stem}/__init__.py", f"{stem}.py") if file in PROJECT["modules"]), None)
        if file is None:
            return None
        source = PROJECT["modules"][file]
        is_package = file.endswith("/__init__.py")
        if not os.path.exists(source):  # It was deleted, or a module has become a package or the other way round.
            folder = os.path.dirname(os.path.dirname(source) if is_package else source)
            if replacement := PathFinder.find_spec(name, [folder]):
                return replacement
            raise ModuleNotFoundError(f"No module named {name!r}: {source} is gone", name=name)
        installed = os.path.join(_SITE, file)
        spec = ModuleSpec(name, Loader(name, installed, source), origin=installed, is_package=is_package)
        spec.has_location = True
        if is_package:  # The second folder supplies the modules that were written after the install.
            spec.submodule_search_locations = [os.path.dirname(installed), os.path.dirname(source)]
        return spec


def install() -> None:
    # It comes first, or a package in the current folder would hide the installed one, which has the libraries.
    sys.meta_path.insert(0, Finder)
