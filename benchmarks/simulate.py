"""Simulates a build's compiles on more cores, from the step times in a report of `kbuild build --json`.

Each step takes its recorded CPU time on one core, and starts once the steps that it needs have ended. The slowest file
goes first. Configuring, linking, memory and transfers are left out, so the result is the least that a build can take.
Usage: python benchmarks/simulate.py [REPORT] [--cores 16 64 256]
"""

import argparse
import heapq
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(eq=False)
class Task:
    name: str
    seconds: float
    priority: float  # The time of its whole file.
    needs: list["Task"] = field(default_factory=list)


def tasks_of(file: dict[str, Any]) -> list[Task]:
    """cudafe++ runs beside each architecture's cicc and ptxas, and the host compiler after them all."""
    total = sum(step["cpu_seconds"] for step in file["steps"])

    def named(*programs: str) -> list[Task]:
        steps = [step for step in file["steps"] if step["name"].startswith(programs)]
        return [Task(f"{step['name']} of {file['source']}", step["cpu_seconds"], total) for step in steps]

    quick = named("nvcc", "preprocess", "module id", "fatbinary")
    start = Task(f"preprocessing of {file['source']}", sum(task.seconds for task in quick), total)
    front = named("cudafe++")
    devices = named("cicc")
    assemblers = named("ptxas")
    last = named("host", "whole")
    for task in (*front, *devices):
        task.needs = [start]
    for task in assemblers:
        arch = task.name.split()[1].replace("sm_", "compute_")
        task.needs = [device for device in devices if device.name.split()[1] == arch] or devices
    for task in last:
        task.needs = [start, *front, *devices, *assemblers]
    return [start, *front, *devices, *assemblers, *last]


def simulate(tasks: list[Task], cores: int) -> dict[Task, float]:
    """Return the time at which each task ends."""
    waiting = sorted(tasks, key=lambda task: -task.priority)
    running: list[tuple[float, int, Task]] = []
    ended: dict[Task, float] = {}
    now = 0.0
    while waiting or running:
        ready = [task for task in waiting if all(needed in ended for needed in task.needs)]
        for task in ready[: cores - len(running)]:
            waiting.remove(task)
            heapq.heappush(running, (now + task.seconds, id(task), task))
        now, _, task = heapq.heappop(running)
        ended[task] = now
    return ended


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("report", nargs="?", type=Path, default=Path(__file__).with_name("tf_kernel_steps.json"))
    parser.add_argument("--cores", type=int, nargs="+", default=[16, 64, 256])
    options = parser.parse_args()
    files = [file for cell in json.loads(options.report.read_text())["cells"] for file in cell["files"]]
    tasks = [task for file in files for task in tasks_of(file)]
    work = sum(task.seconds for task in tasks)
    unlimited = simulate(tasks, len(tasks))
    slowest = max(tasks, key=lambda task: task.seconds)
    print(f"{len(files)} files take {work:.0f} s of CPU time.")
    print(f"The slowest step is {slowest.name}, with {slowest.seconds:.0f} s.")
    print(f"The longest chain of steps takes {max(unlimited.values()):.0f} s, and ends in {list(unlimited)[-1].name}.")
    for cores in options.cores:
        seconds = max(simulate(tasks, cores).values())
        print(f"{cores} cores: {seconds:.0f} s, with {work / seconds / cores:.0%} of the cores busy")


if __name__ == "__main__":
    main()
