"""Runs a suite inside the throwaway environment, and checks that the code that ran is the wheel's.

Usage: python -I run_suite.py REQUEST.json. Events are appended to a file as they happen, so that a crash
or a hang leaves the name of the test behind.
"""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import json
import sys
import traceback
from pathlib import Path
from typing import Any

import pytest


class Recorder:
    def __init__(self, path: str) -> None:
        self._path = Path(path)

    def write(self, event: str, text: str = "") -> None:
        with self._path.open("a") as file:
            file.write(json.dumps([event, text]) + "\n")

    def pytest_configure(self, config: pytest.Config) -> None:
        for suite in ("cpu", "smoke", "bounded", "full"):
            config.addinivalue_line("markers", f"{suite}: part of kbuild's {suite} suite")

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if not session.config.getoption("collectonly"):
            self.write("selected", str(len(session.items)))

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self.write("ended", nodeid)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.write("started", nodeid)
        if observer := getattr(sys.modules.get("_kbuild_launch_observer"), "observer", None):
            observer.before_test()

    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        fixture = getattr(item, "funcargs", {}).get("benchmark")
        if call.when == "call" and call.excinfo is None and item.config.getoption("benchmark_only", False):
            median = fixture.stats.get("median") if fixture and fixture.stats else 0
            if median > 0:
                self.write("timed", json.dumps([item.nodeid, median]))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.write("errors" if report.failed else "skipped", report.nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self.write("errors" if report.failed and report.when != "call" else report.outcome, report.nodeid)


def foreign_modules(request: dict[str, Any]) -> list[str]:
    """Report each loaded module or library that has one of the wheel's names but is not the wheel's file."""
    site = Path(request["site"]).resolve()
    hashes = request["hashes"]
    files = {
        name: Path(file)
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] in request["imports"] and (file := vars(module).get("__file__"))
    }
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        mapped = line[line.find("/") :]
        files.update({name: Path(mapped) for name in request["libraries"] if mapped.endswith(f"/{name}")})
    problems = []
    for name, file in sorted(files.items()):
        file = file.resolve()
        member = file.relative_to(site).as_posix() if file.is_relative_to(site) else None
        if member not in hashes:
            problems.append(f"{name} was loaded from {file}, not from the wheel")
        elif hashlib.sha256(file.read_bytes()).hexdigest() != hashes[member]:
            problems.append(f"{member} is no longer the wheel's file")
    return problems


def serve_as_hub_kernel(package: str) -> None:
    """The tests of a build.toml project ask `kernels` for the kernel, and would otherwise test a download of it."""
    if importlib.util.find_spec("kernels") is None:
        return
    kernels: Any = importlib.import_module("kernels")
    from_the_hub = kernels.get_kernel

    def get_kernel(repo_id: str, *args: Any, **options: Any) -> Any:
        if repo_id.rpartition("/")[2].replace("-", "_") == package:
            return importlib.import_module(package)
        return from_the_hub(repo_id, *args, **options)

    kernels.get_kernel = get_kernel


def main() -> int:
    request = json.loads(Path(sys.argv[1]).read_text())
    recorder = Recorder(request["events"])
    for name in request["preload"] + request["imports"]:
        recorder.write("started", f"import {name}")
        try:
            importlib.import_module(name)
        except Exception as error:
            traceback.print_exc()
            recorder.write("problem", f"import {name} failed: {error}")
            recorder.write("finished")
            return 1
    if request["hub_kernel"]:
        serve_as_hub_kernel(request["hub_kernel"])
    code = int(pytest.main(request["args"], plugins=[recorder]))
    for problem in foreign_modules(request):
        recorder.write("problem", problem)
    recorder.write("finished")
    return code


if __name__ == "__main__":
    sys.exit(main())
