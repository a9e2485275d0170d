"""Runs a host compile that ccache missed, with torch/extension.h precompiled where that pays: `pch.py COMMAND...`.

Making the header costs more than one compile saves, so a cold build never does. It is below ccache, so it is
in no key.
"""

import fcntl
import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

_HEADER = "torch/extension.h"
_BUILDS_BEFORE_IT_PAYS = 3
_MOST_KEPT = 2  # Each is 0.7 GB.


def shared_flags(argv: list[str]) -> list[str]:
    """Less what differs between files and extensions."""
    own = {"-o", "-c", "-MF", "-MT", "-MQ"}
    *flags, _ = argv  # ccache puts the source last.
    return [
        word
        for before, word in zip(["", *flags], flags, strict=False)
        if word not in {*own, "-MD"} and before not in own - {"-c"} and not word.startswith("-DTORCH_EXTENSION_NAME=")
    ]


def make(flags: list[str], folder: Path, own_folders: tuple[str, ...]) -> None:
    header, partial, used = folder / _HEADER, folder / "partial", folder / "used"
    header.parent.mkdir(exist_ok=True)
    header.write_text(f"#include_next <{_HEADER}>\n")
    argv = [*flags, "-MD", "-MF", str(used), "-x", "c++-header", str(header), "-o", str(partial)]
    made = subprocess.run(argv, capture_output=True, check=False).returncode == 0
    # ccache is not told what went into it, so nothing that can change may.
    paths = (os.path.abspath(word) for word in used.read_text().split()[1:] if word != "\\") if made else ()  # noqa: PTH100
    if made and not any(path.startswith(own_folders) for path in paths):
        partial.rename(f"{header}.gch")
    partial.unlink(missing_ok=True)
    (folder / "tried").touch()
    others = sorted(folder.parent.glob(f"*/{_HEADER}.gch"), key=lambda path: -path.stat().st_mtime)
    for old in others[_MOST_KEPT:]:
        shutil.rmtree(old.parents[1], ignore_errors=True)


def main() -> None:
    argv, settings = sys.argv[1:], json.loads(Path(__file__).with_name("settings.json").read_text())
    flags = shared_flags(argv)
    key = hashlib.sha256(json.dumps([flags, os.environ["CCACHE_COMPILERCHECK"]]).encode()).hexdigest()[:24]
    folder = Path(os.environ["CCACHE_DIR"], "headers", key)
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "tried").exists():
        with (folder / "builds").open("a+") as builds:
            builds.write(f"{settings['run']}\n")
            builds.seek(0)
            if len(set(builds)) >= _BUILDS_BEFORE_IT_PAYS:
                fcntl.flock(builds, fcntl.LOCK_EX)
                if not (folder / "tried").exists():
                    make(flags, folder, (settings["src"], settings["build"]))
    found = [f"-I{folder}"] if (folder / f"{_HEADER}.gch").exists() else []
    os.execv(argv[0], [argv[0], *found, *argv[1:]])


if __name__ == "__main__":
    main()
