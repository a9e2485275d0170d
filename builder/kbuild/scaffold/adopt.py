"""Writes the recipe for a project that has its own build, and lists what had to be assumed."""

import contextlib
import json
import os
import re
from collections.abc import Container
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from kbuild.formats.toml import TomlFile, lookup
from kbuild.model.torch import is_torch
from kbuild.model.versions import PYTHONS, numbers
from kbuild.recipe.declared import valid_requirements
from kbuild.recipe.project import Declared
from kbuild.recipe.survey import PACKAGE_OF, outside_imports, switches
from kbuild.scaffold.locate import root_of
from kbuild.scaffold.torch_use import use_of_torch
from kbuild.scaffold.versions import Versions, as_given, newest_allowed

_KINDS = {"setuptools": "setuptools", "scikit_build_core": "scikit-build-core", "mesonpy": "meson-python"}
_PYTHONS = ("3.12", "3.13", "3.11", *PYTHONS)  # The first one that the project allows is chosen.
_EXCLUDE = """# The build sees every file except hidden ones and these, which builds in place leave behind.
exclude = ["*.cpython-*.so", "*.abi3.so", "*.o"]
"""


def kind_of(declared: Declared) -> str:
    backend = declared.system.build_backend
    return _KINDS.get(re.split(r"[.:]", backend)[0], backend)


class RecipeDraft:
    """Each method writes one table of the recipe, and adds its guesses to `assumed`."""

    def __init__(self, recipe_folder: Path, folder: Path, declared: Declared, torch: str | None) -> None:
        self._folder = folder
        self._declared = declared
        self._build_requires = valid_requirements(declared.system.requires)
        self._build_packages = {canonicalize_name(requirement.name) for requirement in self._build_requires}
        self._given_torch = torch
        self._torch_use = use_of_torch(folder, [*self._build_requires, *declared.dependencies])
        if torch and not self._torch_use:
            self._torch_use = "you gave --torch"
        path = folder / "pyproject.toml"
        self._pyproject = TomlFile(path, "project file").data if path.is_file() else {}
        self.assumed: list[str] = []
        tables = ["schema_version = 1\n", self._project(recipe_folder), self._matrix()]
        tables += [self._build(), self._variables(), self._wheel(), self._tests()]
        self.text = "\n".join(filter(None, tables))

    def _setting(self, *keys: str) -> str:
        value = lookup(self._pyproject, *keys)
        return value if isinstance(value, str) else ""

    def _project(self, recipe_folder: Path) -> str:
        lines = "[project]\n"
        if self._folder != recipe_folder:
            path = os.path.relpath(self._folder, recipe_folder)
            self.assumed.append(f"the project is in {path} (project.path)")
            lines += f"path = {json.dumps(path, ensure_ascii=False)}\n"
        root = root_of(self._folder, recipe_folder)
        if root != self._folder:
            self.assumed.append(f"its build reads files above its own folder, so it sees all of {root} (project.root)")
            lines += f"root = {json.dumps(os.path.relpath(root, recipe_folder))}\n"
        return lines + _EXCLUDE

    def _python(self) -> str:
        with contextlib.suppress(InvalidSpecifier):
            allowed = SpecifierSet(self._setting("project", "requires-python"))
            return next((python for python in _PYTHONS if allowed.contains(f"{python}.9")), _PYTHONS[0])
        return _PYTHONS[0]

    def _matrix(self) -> str:
        python = self._python()
        requirements = list(filter(is_torch, (*self._build_requires, *self._declared.dependencies)))
        if self._given_torch:
            versions = as_given(self._given_torch, python)
        else:
            versions = newest_allowed(requirements, python) if self._torch_use else Versions()
        families = ", ".join(versions.families)
        torch = versions.torch
        self.assumed.append(f"it is built with CUDA {versions.cuda} and Python {python} for {families} ([matrix])")
        if self._torch_use:
            self.assumed.append(f"it needs torch, because {self._torch_use} (matrix.torch)")
            self.assumed.append(f"it is built against torch {torch}, which {versions.reason} (matrix.torch)")
        else:
            self.assumed.append("it does not use torch, so its wheels will not require torch (matrix.torch)")
        for requirement in requirements:
            if not requirement.specifier.contains(torch, prereleases=True):
                self.assumed.append(f"it asks for {requirement}, which torch {torch} is not: check matrix.torch")
        listed = json.dumps(torch if self._torch_use else [])
        return f'[matrix]\nsm = [{families}]\ncuda = "{versions.cuda}"\ntorch = {listed}\npython = "{python}"\n'

    def _build(self) -> str:
        abi = "classic"
        if self._torch_use:
            self.assumed.append("it uses torch's C++ API, so each wheel requires exactly its torch (build.abi)")
        elif self._has_one_wheel_for_all_pythons():
            abi = "stable"
            self.assumed.append("one wheel serves every Python, as its wheel.py-api says (build.abi)")
        else:
            self.assumed.append("each Python needs a wheel of its own, unless the module is abi3 (build.abi)")
        requires = _packages(outside_imports([self._folder / "setup.py"], self._folder), self._build_packages)
        if requires:
            self.assumed.append(f"setup.py imports {', '.join(requires)} without requiring it (build.requires)")
        return f'[build]\nbackend = "pep517"\nabi = "{abi}"\nrequires = {json.dumps(requires)}\n'

    def _has_one_wheel_for_all_pythons(self) -> bool:
        api = self._setting("tool", "scikit-build", "wheel", "py-api")
        if oldest := re.fullmatch(r"cp3([0-9]+)", api):
            return (3, int(oldest[1])) <= numbers(self._python())
        return api.startswith("py")

    def _variables(self) -> str:
        found = switches(self._folder)
        # A project that publishes its own wheels downloads one, unless it is told to build.
        chosen = {name: value for name, value in found.items() if value and name.endswith("FORCE_BUILD")}
        self.assumed += [f"{name}={value} makes the project compile (build.env)" for name, value in chosen.items()]
        if self._declared.version_from_git:
            self.assumed.append("its version comes from git's tags, unless you give --set-version")
        others = [name for name in found if name not in chosen]
        if others:
            names = ", ".join(others)
            self.assumed.append(f"setup.py's other variables keep their defaults: {names} (build.env, or --env)")
        lines = [f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in chosen.items()]
        lines += [f'# {name} = ""\n' for name in others]
        return "[build.env]\n" + "".join(lines) if lines else ""

    def _wheel(self) -> str:
        checked = "torch and the GPUs" if self._torch_use else "the GPUs"
        self.assumed.append(f"importing the package checks {checked} (wheel.guard)")
        return "[wheel]\nguard = true\n"

    def _tests(self) -> str:
        path = next((name for name in ("tests", "test") if any((self._folder / name).rglob("*.py"))), None)
        if path is None:
            self.assumed.append("there are no tests yet: `kbuild test` needs pytest files in tests/ (tests.path)")
            return ""
        self.assumed.append(f"the smoke suite is all of {path}/ (tests.suites)")
        packages, unknown = self._imported_by_tests(self._folder / path)
        if unknown:
            self.assumed.append(
                f"the tests also import {', '.join(unknown)}: add what the wheel lacks to tests.requires"
            )
        return f'[tests]\npath = "{path}"\nrequires = {json.dumps(packages)}\nsuites.smoke.args = []\n'

    def _imported_by_tests(self, folder: Path) -> tuple[list[str], list[str]]:
        """Return the packages that the tests need, and the modules whose package kbuild does not know."""
        modules = outside_imports(folder.rglob("*.py"), self._folder)
        names = [self._declared.name, *(requirement.name for requirement in self._declared.dependencies), "pytest"]
        if self._torch_use:
            names += ["torch", "triton", "setuptools", "distutils", "wheel"]
        present = set(map(canonicalize_name, names))
        unknown = [name for name in modules if name not in PACKAGE_OF and canonicalize_name(name) not in present]
        return _packages(modules, present), unknown


def _packages(modules: list[str], present: Container[str]) -> list[str]:
    return [PACKAGE_OF[name] for name in modules if name in PACKAGE_OF and PACKAGE_OF[name] not in present]
