"""Asks uv to resolve requirements, and keeps the names and hashes from its answer."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec
from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from kbuild.errors import FailedError, UsageError
from kbuild.inputs.index import INDEX_FIX, uv_online
from kbuild.model.cells import MANYLINUX
from kbuild.model.lock import LockedFile, PythonPackage
from kbuild.model.versions import PYTHONS
from kbuild.system.files import sha256_file

# Only wheels are allowed, because resolving a source distribution would run its code outside the sandbox.
# Without --refresh, uv would not see a package that was published in the last ten minutes.
COMPILE = (
    "pip", "compile", "-", "--format=pylock.toml", "--no-header", f"--python={sys.executable}", "--only-binary=:all:",
    "--refresh",
)  # fmt: skip
NO_SOLUTION = "No solution found"
_EVERY_PYTHON = f"python_full_version >= '{PYTHONS[0]}'"


@dataclass(frozen=True)
class Index:
    """The user's Python index, as a machine with this CPU sees it. `cuda` chooses the index of torch's builds."""

    cpu: str
    cuda: str

    def resolve(self, requirement: str, *options: str, python: str | None = None) -> list[PythonPackage]:
        """Resolve for one Python, or else for each that the requirement allows.

        The list is empty if the index has no wheels that meet the requirement.
        """
        return read_pylock(self._compile(requirement, options, python), self.cpu, self._platform)

    def neighbours(self, name: str, version: str, python: str | None = None) -> list[str]:
        """Return the versions of a package that come just before and just after this one."""
        before = self.resolve(f"{name}<{version}", "--no-deps", python=python)
        after = self.resolve(f"{name}>{version}", "--no-deps", "--resolution=lowest", python=python)
        # The answer may have one version for each range of Pythons.
        found = [sorted((package.version for package in packages), key=Version) for packages in (before, after)]
        return found[0][-1:] + found[1][:1]

    def files(self, requirement: str, *, sdist: bool = False) -> tuple[str, list[tuple[str, str, str]]]:
        """Return the newest version that meets a requirement, and the name, address and sha256 of each of its files.

        The files are its wheels, or its source distribution if that is asked for or no version has a wheel.
        """
        text = "" if sdist else self._compile(requirement, ("--no-deps",), None)
        text = text or self._compile(requirement, ("--no-deps",), None, {Requirement(requirement).name: []})
        entries = msgspec.toml.decode(text).get("packages")
        if not entries:
            return "", []
        entry = max(entries, key=lambda entry: Version(entry["version"]))
        files = [wheel for wheel in entry.get("wheels", ()) if _runs_on(wheel, self.cpu) and not sdist]
        found = []
        for file in files or filter(None, [entry.get("sdist")]):
            name = file.get("name") or _location(file).name
            found.append((name, str(file.get("path") or file["url"]), file.get("hashes", {}).get("sha256", "")))
        return entry["version"], sorted(found)

    @property
    def _platform(self) -> str:
        return f"platform_machine == '{self.cpu}' and sys_platform == 'linux'"

    def _compile(
        self, requirement: str, options: Sequence[str], python: str | None, sdists: dict[str, list[str]] | None = None
    ) -> str:
        if re.search(r"==.*(dev|a|b|rc)[0-9]", requirement):  # A nightly's own requirements are nightlies too.
            options = [*options, "--prerelease=allow"]
        if python:
            targets = [[f"--python-version={python}", f"--python-platform={self.cpu}-{MANYLINUX}"]]
        else:  # uv resolves for every Python from a given one on, so look for the oldest that the packages allow.
            targets = [[f"--python-version={oldest}", "--universal"] for oldest in PYTHONS]
        for target in targets:
            line = f"{requirement}; {self._platform}"
            result = uv_online([*COMPILE, *target, *options], self.cuda, line, sdists=sdists)
            if NO_SOLUTION not in result.stderr or "Python" not in result.stderr:
                break
        if NO_SOLUTION in result.stderr:
            if "--no-deps" not in options and self._compile(requirement, [*options, "--no-deps"], python):
                message = f"the index has {requirement} for {self.cpu}, but not everything that it requires"
                raise UsageError(message, fix="add an index that has what uv names above", output=result.tail())
            return ""
        if not result.ok:
            raise FailedError(f"{requirement} cannot be looked up", fix=INDEX_FIX, output=result.tail())
        return result.stdout


def read_pylock(text: str, cpu: str, platform: str = "") -> list[PythonPackage]:
    """The packages that have wheels for this CPU. `platform` is a marker that is true of all of them."""
    packages = []
    for entry in msgspec.toml.decode(text).get("packages", ()):
        wheels = [_locked_file(wheel) for wheel in entry.get("wheels", ()) if _runs_on(wheel, cpu)]
        marker = entry.get("marker", "").replace(f" and {platform}", "").replace(platform, "") if platform else ""
        if marker == _EVERY_PYTHON:
            marker = ""
        if wheels:
            wheels.sort(key=lambda wheel: wheel.file)
            name = entry["name"]
            packages.append(PythonPackage(name=name, version=entry["version"], marker=marker, wheels=tuple(wheels)))
    return packages


def _location(wheel: dict[str, Any]) -> Path:
    return Path(wheel.get("path") or unquote(urlsplit(wheel["url"]).path))


def _runs_on(wheel: dict[str, Any], cpu: str) -> bool:
    tags = parse_wheel_filename(wheel.get("name") or _location(wheel).name)[3]
    return any(re.fullmatch(rf"any|(many)?linux\w*_{cpu}", tag.platform) for tag in tags)


def _locked_file(wheel: dict[str, Any]) -> LockedFile:
    file = wheel.get("name") or _location(wheel).name
    sha256 = wheel.get("hashes", {}).get("sha256")
    if not sha256 and ("path" in wheel or wheel["url"].startswith("file:")):
        sha256 = sha256_file(_location(wheel))
    if not sha256:
        raise FailedError(f"the index gives no sha256 for {file}", fix="lock against an index that lists hashes")
    return LockedFile(file=file, sha256=sha256, size=wheel.get("size", 0))
