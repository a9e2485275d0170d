"""Arranges cells as CI jobs: they are built on CPU runners, tested on GPU runners, and published once."""

import math
import re
import shlex
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from kbuild.errors import UsageError, suggestion
from kbuild.model import gpus
from kbuild.model.arch import implied_cpu, loaded_on, parse_gpu
from kbuild.model.gpus import Capability
from kbuild.model.manifest import RELEASE_PAGE
from kbuild.planning.listing import PlannedCell

_MOST_JOBS = 256  # GitHub Actions allows no more in one matrix.
_GITHUB_RUNNERS = {"x86_64": ("ubuntu-24.04",), "aarch64": ("ubuntu-24.04-arm",)}
_USUAL_PYTHON = "3.12"

Labels = tuple[str, ...]


class Runners(Struct, frozen=True):
    by_cpu: dict[str, Labels]
    by_gpu: dict[tuple[Capability, str], Labels]


class Shard(Struct, frozen=True):
    """One job builds the cells of a shard, and the same runners can test them all."""

    cells: Sequence[PlannedCell]
    testers: dict[str, Labels]  # This maps an SM to the labels of the runners that have such a GPU.

    @property
    def name(self) -> str:
        others = len(self.cells) - 1
        return f"{self.cells[0].id}-and-{others}" if others else self.cells[0].id

    @property
    def ids(self) -> str:
        return ",".join(cell.id for cell in self.cells)


def parse_runners(entries: Sequence[str]) -> Runners:
    runners = Runners({}, {})
    for entry in filter(str.strip, entries):
        kind, _, text = entry.partition("=")
        name, _, cpu = kind.strip().partition("/")
        labels = tuple(label.strip() for label in text.split(","))
        if not all(re.fullmatch(r"[\w .:/=+-]+", label) for label in labels):
            fix = "write h100=LABEL, or x86_64=LABEL,LABEL"
            raise UsageError(f"'{entry}' names no runner", where="--runs-on", fix=fix)
        gpu = parse_gpu(name)
        if name in _GITHUB_RUNNERS and not cpu:
            first = runners.by_cpu.setdefault(name, labels)
        elif isinstance(gpu, tuple) and cpu in ("", *_GITHUB_RUNNERS):
            first = runners.by_gpu.setdefault((gpu, cpu or implied_cpu(name) or "x86_64"), labels)
        else:
            fix = suggestion(name, [*_GITHUB_RUNNERS, *gpus.NVIDIA_NAMES])
            if cpu or not fix.endswith("?"):
                fix = "give one such as x86_64, 90, h100, gh200 or h100/aarch64"
            raise UsageError(f"'{kind}' is not a CPU or a known GPU", where="--runs-on", fix=fix)
        if first != labels:
            fix = "give all runners of one kind a label that they share"
            raise UsageError(f"'{entry}' is of the same kind as an earlier entry", where="--runs-on", fix=fix)
    return runners


def shard(cells: Sequence[PlannedCell], runners: Runners) -> list[Shard]:
    """Give each cell a job of its own, or as few cells to each job as the limit on jobs allows."""
    alike: dict[object, list[PlannedCell]] = {}
    for cell in cells:
        alike.setdefault((cell.sm, cell.archs, cell.ptx, cell.cpu, cell.python), []).append(cell)
    groups = [Shard(group, _testers(group[0], runners)) for group in alike.values()]
    for size in range(1, len(cells) + 1):
        if sum(math.ceil(len(group.cells) / size) * max(len(group.testers), 1) for group in groups) <= _MOST_JOBS:
            break
    else:
        raise UsageError(f"the matrix needs over {_MOST_JOBS} jobs", fix="split the recipe into several")
    shards = []
    for group in groups:
        for start in range(0, len(group.cells), size):
            shards.append(Shard(group.cells[start : start + size], group.testers))
    return shards


def _testers(cell: PlannedCell, runners: Runners) -> dict[str, Labels]:
    testers = {}
    for (gpu, cpu), labels in sorted(runners.by_gpu.items()):
        if cpu == cell.cpu and (not cell.archs or loaded_on(gpu, cell.archs, cell.ptx)):
            testers[f"{gpu[0]}{gpu[1]}"] = labels
    return testers


def github_builds(shards: Sequence[Shard], runners: Runners) -> dict[str, Any]:
    labels = _GITHUB_RUNNERS | runners.by_cpu
    return {"include": [_github_job(shard) | {"runs-on": labels[shard.cells[0].cpu]} for shard in shards]}


def github_tests(shards: Sequence[Shard]) -> dict[str, Any]:
    jobs = []
    for shard in shards:
        jobs += [_github_job(shard) | {"gpu": gpu, "runs-on": labels} for gpu, labels in shard.testers.items()]
    return {"include": jobs}


def _github_job(shard: Shard) -> dict[str, object]:
    first = shard.cells[0]
    return {"name": shard.name, "sm": first.sm, "cells": shard.ids, "python": first.python or _USUAL_PYTHON}


def gitlab(shards: Sequence[Shard], runners: Runners, recipe: list[str], selectors: list[str]) -> dict[str, Any]:
    """`recipe` and `selectors` are the options of the command that asked for the pipeline."""
    # Without a rule, the child of a merge request's pipeline would be empty.
    jobs: dict[str, Any] = {"workflow": {"rules": [{"when": "always"}]}, "stages": ["build", "test", "release"]}
    for shard in shards:
        first = shard.cells[0]
        if first.cpu not in ("x86_64", *runners.by_cpu):
            raise UsageError(f"no runner is named for {first.cpu}", fix=f"give --runs-on {first.cpu}=TAG")
        build = "kbuild build --locked --out=dist " + shlex.join([*recipe, f"--sm={first.sm}", f"--cell={shard.ids}"])
        jobs[f"build {shard.name}"] = _gitlab_job("build", build, runners.by_cpu.get(first.cpu), "dist/")
        for gpu, tags in shard.testers.items():
            test = _gitlab_job("test", _gitlab_test(gpu), tags, "dist/*.receipt.json", "dist/*.benchmark.json")
            jobs[f"test {shard.name} on sm_{gpu}"] = test | {"needs": [f"build {shard.name}"]}
    release = shlex.join(["kbuild", "release", "--no-build", "--out=dist", *recipe, *selectors])
    # The store is named, so that an unset variable fails the job instead of publishing into the runner's home.
    script = f'{release} --store="$KBUILD_STORE"'
    return jobs | {"release": _gitlab_job("release", script, runners.by_cpu.get("x86_64"), f"dist/{RELEASE_PAGE}")}


def _gitlab_test(gpu: str) -> str:
    options = f'"$wheel" --for-release --sm={gpu}'
    benchmark = f'[ -z "$KBUILD_AGAINST" ] || kbuild benchmark {options} --against="$KBUILD_AGAINST"'
    return f"for wheel in dist/*.whl; do kbuild test {options} || exit; {benchmark} || exit; done"


def _gitlab_job(stage: str, script: str, tags: Labels | None, *artifacts: str) -> dict[str, Any]:
    job: dict[str, Any] = {"stage": stage}
    if tags:
        job["tags"] = list(tags)
    return job | {"script": [script], "artifacts": {"paths": list(artifacts), "when": "always"}}
