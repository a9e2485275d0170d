"""The throwaway environment. The wheel is installed in it, and only what the wheel and its tests declare is added."""

import os
import sys
from importlib.metadata import Distribution
from pathlib import Path

from packaging.utils import canonicalize_name

from kbuild.errors import CannotCheckError, FailedError
from kbuild.host.packages import Closure, Unmet, link_tree, top_level_paths
from kbuild.host.python import Interpreter
from kbuild.inputs.index import INDEX_FIX, uv_offline, uv_online, wheel_for_uv
from kbuild.model.events import Listener, Notice
from kbuild.model.manifest import Manifest
from kbuild.store.secrets import is_secret
from kbuild.system.files import remove_tree

_TESTS = "the tests"


def _variables(folder: Path) -> dict[str, str]:
    """A release holds the store's credentials, and pytest prints the environment with many failures."""
    inherited = {name: value for name, value in os.environ.items() if not is_secret(name)}
    variables = {
        name: value for name, value in inherited.items() if not name.startswith(("PYTHON", "PYTEST_", "KBUILD_"))
    }
    (folder.parent / "tmp").mkdir()
    return variables | {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "TMPDIR": str(folder.parent / "tmp"),
        "VIRTUAL_ENV": str(folder),
        "PATH": f"{folder / 'bin'}:{variables.get('PATH', '')}",
    }


class Environment:
    def __init__(self, folder: Path, base: Interpreter, wheel: Path, gpu_variables: dict[str, str]) -> None:
        self.base = base
        self.is_emulated = base.is_emulated
        self.folder = folder
        self.python = folder / "bin" / "python"
        self.tests = folder.parent / "tests"
        self.variables = _variables(folder) | gpu_variables
        result = uv_offline("venv", "--no-project", f"--python={base.executable}", folder)
        if not result.ok:
            message = f"no environment can be made from {base.executable}"
            raise CannotCheckError(message, fix="give another with --python", output=result.tail())
        self.site = next(folder.glob("lib/*/site-packages"))
        result = uv_offline(
            "pip", "install", f"--python={self.python}", "--no-deps", "--no-index", *wheel_for_uv(wheel)
        )
        if not result.ok:
            raise FailedError(f"{wheel.name} does not install", fix="`kbuild verify` may say why", output=result.tail())

    def provide(self, manifest: Manifest, locked_torch: Path | None, notify: Listener) -> list[str]:
        """Add what the wheel and its tests require. Return the wheel's requirements that are still unmet."""
        name = canonicalize_name(manifest.package.name)
        sources = [str(locked_torch)] if locked_torch else self.base.path

        def resolve() -> Closure:
            return self._closure(*sources).add("kbuild", [name]).add(_TESTS, manifest.recipe.tests.requires)

        needed = resolve()
        missing = []
        if locked_torch:
            missing = [unmet for unmet in needed.unmet if unmet.found is None]
        elif manifest.torch is None:  # No torch dictates the versions, so a wrong version counts as missing too.
            missing = [unmet for unmet in needed.unmet if unmet.requirer in (name, _TESTS)]
        if missing:
            self._download(missing, needed, manifest.cell.cuda)
            needed = resolve()
        self._link(needed)
        for line in manifest.recipe.tests.optional:
            optional = self._closure(*self.base.path).add(_TESTS, [line])
            if not any(unmet.requirer == _TESTS for unmet in optional.unmet):
                self._link(optional)
        if absent := [unmet for unmet in needed.unmet if unmet.requirer in ("kbuild", _TESTS)]:
            raise CannotCheckError(str(absent[0]), fix=f"install it for {self.base.executable}, or use --fresh-torch")
        self.lend("pytest")
        for unmet in needed.unmet:
            if unmet.requirer != name:  # A conflict among the borrowed packages is not the wheel's fault.
                notify(Notice(f"in the borrowed environment, {unmet}", warning=True))
        return [str(unmet) for unmet in needed.unmet if unmet.requirer == name]

    def lend(self, package: str) -> None:
        """Link in one of kbuild's own dependencies."""
        closure = self._closure(*sys.path).add("kbuild", [package])
        if absent := [unmet for unmet in closure.unmet if unmet.requirer == "kbuild"]:
            raise CannotCheckError(str(absent[0]), fix=f"install it for {sys.executable}")
        self._link(closure)

    def _closure(self, *folders: str) -> Closure:
        # The environment's own packages are found first, so an older copy of the wheel is never linked.
        return Closure([str(self.site), *folders], self.base.markers)

    def _borrowed(self, closure: Closure) -> dict[str, Distribution]:
        return {name: package for name, package in closure.found.items() if package.locate_file("") != self.site}

    def _link(self, closure: Closure) -> None:
        for package in self._borrowed(closure).values():
            for path in top_level_paths(package):
                link_tree(path, self.site / path.name)

    def _download(self, missing: list[Unmet], present: Closure, cuda: str) -> None:
        """This must come before any linking, because an installer writes through links into the borrowed packages."""
        replaced = {canonicalize_name(unmet.requirement.name) for unmet in missing}
        kept = {name: package for name, package in self._borrowed(present).items() if name not in replaced}
        # A bare record makes the installer take a package for installed, and a pin keeps it from replacing that.
        records = {name: self.site / f"{name.replace('-', '_')}-{kept[name].version}.dist-info" for name in kept}
        for name, record in records.items():
            record.mkdir()
            (record / "METADATA").write_text(kept[name].read_text("METADATA") or "")
        pins = "".join(f"{name}=={package.version}\n" for name, package in kept.items())
        lines = [unmet.plain for unmet in missing]
        result = uv_online(["pip", "install", f"--python={self.python}", "--constraint=-", *lines], cuda, pins)
        for record in records.values():
            remove_tree(record)
        if not result.ok:
            raise CannotCheckError(f"{', '.join(lines)} cannot be installed", fix=INDEX_FIX, output=result.tail())
