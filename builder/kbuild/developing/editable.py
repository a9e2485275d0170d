"""Installs a wheel so that its Python files are taken from the project."""

import base64
import csv
import hashlib
import json
import posixpath
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from kbuild import shipped
from kbuild.backends.base import Built
from kbuild.errors import FailedError
from kbuild.host.python import Interpreter
from kbuild.inputs.index import install_wheel
from kbuild.model.cells import import_name
from kbuild.system.files import sha256_file, write_atomic


def source_of_each_module(files: Mapping[str, Path], sources: Mapping[str, str]) -> dict[str, str]:
    """Find the source that each Python file of a wheel is a copy of. `sources` has the sha256 of each, by its name.

    A project's own build may put a file anywhere, so only the contents can tell. A generated file has no source.
    """
    by_contents: dict[tuple[str, str], list[str]] = {}
    for name, sha256 in sources.items():
        by_contents.setdefault((posixpath.basename(name), sha256), []).append(name)
    copies = {
        member: by_contents.get((posixpath.basename(member), sha256_file(path)), [])
        for member, path in files.items()
        if member.endswith(".py") and ".data/" not in member
    }
    # Many files are alike, such as empty ones. The others in the same package show which folder it comes from.
    votes = Counter(
        (posixpath.dirname(member), posixpath.dirname(name)) for member, names in copies.items() for name in names
    )
    found = {}
    for member, names in copies.items():
        ranked = {
            name: (votes[posixpath.dirname(member), posixpath.dirname(name)], _shared_ending(member, name))
            for name in names
        }
        if ranked:
            found[member] = max(ranked, key=ranked.__getitem__)
    return found


def _shared_ending(one: str, other: str) -> int:
    return len(posixpath.commonpath(["/".join(reversed(name.split("/"))) for name in (one, other)]).split("/"))


def install_editable(wheel: Path, built: Built, python: Interpreter) -> Path:
    """Return the path of its RECORD, which lists every file, so that any installer can remove them again."""
    job = built.job
    sources = job.sources
    matched = source_of_each_module(built.files, {name: file.sha256 for name, file in sources.files.items()})
    project = {
        "modules": {member: str(sources.path(name)) for member, name in matched.items()},
        "guarded": [package.replace("/", ".") for package in built.guarded_packages] if job.recipe.wheel.guard else [],
    }
    module = f"_kbuild_editable_{import_name(job.project.name)}"
    dist_info = f"{job.stem}.dist-info"
    finder = f"{(shipped.FOLDER / 'editable.py').read_text()}\n\nPROJECT.update({project!a})\ninstall()\n"
    origin = {"url": job.project.folder.as_uri(), "dir_info": {"editable": True}}
    install_wheel(wheel, python.executable)
    site = next((Path(folder) for folder in python.path if Path(folder, dist_info).is_dir()), None)
    if site is None:
        raise FailedError(f"{python.executable} does not look in the folder that {wheel.name} was installed into")
    # The .pth file comes last, so that no Python starts with it and without the module.
    added = {
        f"{dist_info}/direct_url.json": json.dumps(origin),
        f"{module}.py": finder,
        f"{module}.pth": f"import {module}\n",
    }
    record = site / dist_info / "RECORD"
    with record.open(newline="", encoding="utf-8") as file:
        rows = [row for row in csv.reader(file) if row[0] not in added]
    with record.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([*rows, *(_row(name, text.encode()) for name, text in added.items())])
    for name, text in added.items():
        write_atomic(site / name, text.encode())
    return record


def _row(name: str, data: bytes) -> list[str]:
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
    return [name, f"sha256={digest}", str(len(data))]
