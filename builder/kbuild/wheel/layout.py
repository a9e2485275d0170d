"""A wheel's files as they are installed."""

import re
import shutil
import zipfile
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from kbuild.model.cells import import_name
from kbuild.system.files import CHUNK


def extract(wheel: Path, folder: Path) -> None:
    """Raises ValueError for a name that leads elsewhere."""
    with zipfile.ZipFile(wheel) as archive:
        for entry in (entry for entry in archive.infolist() if not entry.is_dir()):
            name = PurePosixPath(entry.filename)
            if name.is_absolute() or ".." in name.parts:
                raise ValueError(f"{name} leads outside it")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with archive.open(entry) as source, (folder / name).open("wb") as target:
                shutil.copyfileobj(source, target, CHUNK)
            (folder / name).chmod(0o755 if entry.external_attr >> 16 & 0o100 else 0o644)


def own_packages(project: str, members: Collection[str], binaries: Collection[str]) -> tuple[str, ...]:
    """The folders of the project's packages, its namesake first. A stray `tests` or `examples` is none of them."""
    folders = {name.removesuffix("/__init__.py") for name in members if name.endswith("/__init__.py")}
    importable = sorted(folder for folder in folders if all(map(str.isidentifier, folder.split("/"))))
    outermost = [each for each in importable if not any(str(up) in folders for up in PurePosixPath(each).parents)]
    named = [each for each in outermost if each.replace("/", "_").lower() == import_name(project)]
    compiled = [each for each in outermost if any(name.startswith(f"{each}/") for name in binaries)]
    others = [each for each in outermost if not re.fullmatch(r"(test|example|benchmark|doc)s?", each)]
    return tuple(dict.fromkeys(named + compiled or others))


def import_names(project: str, members: Collection[str], binaries: Collection[str]) -> tuple[str, ...]:
    """Its packages, or where it has none, its extension modules."""
    packages = tuple(folder.replace("/", ".") for folder in own_packages(project, members, binaries))
    modules = (re.fullmatch(r"(\w+)\.(cpython-[\w-]+|abi3)\.so", name) for name in sorted(binaries))
    return packages or tuple(found[1] for found in modules if found)
