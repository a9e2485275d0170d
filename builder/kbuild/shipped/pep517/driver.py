"""Calls the project's build backend: `driver.py JOBS`."""

import importlib
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any


def record_tools(build: Path, backend: str) -> None:
    nvcc = re.search(r"V(\d[\d.]*)", subprocess.check_output(["nvcc", "--version"], text=True))
    cxx = subprocess.check_output([os.environ.get("CXX", "c++"), "-dumpfullversion", "-dumpversion"], text=True)
    versions = {
        "nvcc": nvcc[1] if nvcc else "",
        "cxx": cxx.strip(),
        "python": sys.version.split()[0],
        "backend": backend,
    }
    (build / "tools.txt").write_text("".join(f"{tool};{version}\n" for tool, version in versions.items()))


def main() -> None:
    settings = json.loads(Path(__file__).with_name("settings.json").read_text())
    os.environ["MAX_JOBS"] = os.environ["CMAKE_BUILD_PARALLEL_LEVEL"] = sys.argv.pop()
    record_tools(Path(settings["build"]), settings["backend"])
    os.chdir(settings["src"])
    sys.path[:1] = [str(Path(folder).resolve()) for folder in settings["backend_path"]]
    # Backends compile in temporary folders, whose random names would reach the binaries and defeat ccache.
    tempfile._name_sequence = map(str, itertools.count())  # type: ignore[attr-defined]
    module, _, attributes = settings["backend"].partition(":")
    backend: Any = importlib.import_module(module)
    for name in filter(None, attributes.split(".")):
        backend = getattr(backend, name)
    out = Path(settings["build"], "wheel")
    out.mkdir()
    backend.build_wheel(str(out), settings["config_settings"] or None)


if __name__ == "__main__":
    main()
