"""Runs a host compile that the cache lacks, with torch/extension.h precompiled where that pays: `pch.py COMMAND...`.

Precompiling costs more than one compile saves, so it waits until several builds have used the same flags. The
launcher calls this script, so the precompiled header is not part of any cache key.
"""

import fcntl
import hashlib
import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

_HEADER = "torch/extension.h"
_FOLDER = "/kbuild/objects"
_BUILDS_BEFORE_IT_PAYS = 3
_MOST_KEPT = 2  # Each precompiled header takes 0.7 GB.
_NAMES_A_FILE = ("-o", "-MF", "-MT", "-MQ")


def shared_flags(argv: list[str]) -> list[str]:
    """Return the command without the parts that differ between files and between extensions."""
    # compiler.py puts the source last.
    words = [word for before, word in itertools.pairwise(["", *argv[:-1]]) if before not in _NAMES_A_FILE]
    flags = [word for word in words if word not in (*_NAMES_A_FILE, "-c", "-MD", "-MMD")]
    return [flag for flag in flags if not flag.startswith("-DTORCH_EXTENSION_NAME=")]


def precompile(flags: list[str], folder: Path, project_folders: tuple[str, ...]) -> None:
    header = folder / _HEADER
    header.parent.mkdir(exist_ok=True)
    header.write_text(f"#include_next <{_HEADER}>\n")
    argv = [*flags, "-MD", "-MF", f"{folder}/used", "-x", "c++-header", str(header), "-o", f"{folder}/partial"]
    if subprocess.run(argv, capture_output=True, check=False).returncode == 0:
        # The cache does not learn which files went into the header, so none of them may be the project's own.
        used = (folder / "used").read_text().replace("\\\n", " ").split()[1:]
        if not any(path.startswith(project_folders) for path in map(os.path.abspath, used)):
            (folder / "partial").rename(f"{header}.gch")
    (folder / "partial").unlink(missing_ok=True)
    (folder / "tried").touch()
    for old in sorted(folder.parent.glob(f"*/{_HEADER}.gch"), key=os.path.getmtime)[:-_MOST_KEPT]:
        shutil.rmtree(old.parents[1], ignore_errors=True)


if __name__ == "__main__":
    settings = json.loads(Path(__file__).with_name("settings.json").read_text())
    flags = shared_flags(sys.argv[1:])
    # A new file of the project could hide one of the headers, so the key covers the text that they give today.
    text = subprocess.run(
        [*flags, "-E", "-x", "c++", "-"], input=f"#include <{_HEADER}>".encode(), capture_output=True, check=False
    )
    key = hashlib.sha256(json.dumps([flags, settings["tools_id"]]).encode() + text.stdout).hexdigest()[:24]
    folder = Path(_FOLDER, key)
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "tried").exists():
        with (folder / "builds").open("a+") as builds:
            builds.write(f"{settings['run']}\n")
            builds.seek(0)
            if len(set(builds)) >= _BUILDS_BEFORE_IT_PAYS:
                fcntl.flock(builds, fcntl.LOCK_EX)
                if not (folder / "tried").exists():  # Another compile may have held the lock.
                    precompile(flags, folder, (settings["src"], settings["build"]))
    include = [f"-I{folder}"] if (folder / f"{_HEADER}.gch").exists() else []
    os.truncate(os.environ["KBUILD_TRACE"], 0)  # What this script has read is no input of the compile.
    os.execv(sys.argv[1], [sys.argv[1], *include, *sys.argv[2:]])
