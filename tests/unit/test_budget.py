import contextlib
import os
import threading

import pytest

from kbuild.host.resources import usable_cores, usable_memory
from kbuild.system.process import Cancelled
from kbuild.workspace.budget import Budget, Claim
from kbuild.workspace.steps.costs import CompiledFile, CompileStep, Costs
from kbuild.workspace.steps.records import StepCache
from support import append, wait_for

GB = 1 << 30


def granted(budget, *claims):
    """The threads of each claim, made in order while the earlier ones run. 0 where it would have to wait."""
    impatient, threads = threading.Event(), []
    impatient.set()
    with contextlib.ExitStack() as running:
        for claim in claims:
            try:
                threads.append(running.enter_context(budget.slot(claim, impatient)))
            except Cancelled:
                threads.append(0)
    return threads


@pytest.mark.parametrize(
    ("budget", "claims", "threads"),
    [
        ({"cores": 2, "memory": 99}, [(1, 1)] * 3, [1, 1, 0]),
        ({"cores": 8, "memory": 20}, [(18, 1), (5, 1), (2, 1)], [1, 0, 1]),
        ({"cores": 8, "memory": 99}, [(1, 5)], [5]),
        ({"cores": 8, "memory": 12}, [(5, 5)], [2]),
        ({"cores": 8, "memory": 4}, [(18, 2), (1, 1)], [1, 0]),
        ({"cores": 8, "memory": 99, "jobs": 1}, [(1, 2), (1, 1)], [1, 0]),
        ({"cores": 2, "memory": 99, "jobs": 2, "threads": 2}, [(1, 5)] * 3, [2, 2, 0]),
        ({"cores": 8, "memory": 99, "threads": 4}, [(1, 5)] * 3, [4, 4, 0]),
    ],
)
def test_admission(budget, claims, threads):
    assert granted(Budget(**budget), *(Claim(*claim) for claim in claims)) == threads


def test_the_steps_of_one_file_count_as_one_job_with_threads():
    claims = [Claim(1, owner=owner) for owner in "aaabc"]
    assert granted(Budget(8, 99, jobs=2, threads=2), *claims) == [1, 1, 0, 1, 0]


def test_the_highest_priority_that_fits_starts_first():
    budget = Budget(2, 10)
    started = []

    def wait(name, claim):
        with budget.slot(claim, threading.Event()):
            started.append(name)

    claims = {"low": Claim(5, priority=1), "high": Claim(5, priority=2), "large": Claim(9, priority=3)}
    threads = [threading.Thread(target=wait, args=item) for item in claims.items()]
    with budget.slot(Claim(5), threading.Event()):
        with budget.slot(Claim(5), threading.Event()):
            for thread in threads:
                thread.start()
            wait_for(lambda: len(budget._waiting) == 3, "three claims")
        wait_for(lambda: len(started) == 2, "two starts")
    for thread in threads:
        thread.join()
    assert started == ["high", "low", "large"]


def test_equal_files_each_get_a_core_before_one_gets_two():
    budget = Budget(2, 10)
    started = []

    def wait(claim):
        with budget.slot(claim, threading.Event()):
            started.append(claim.owner)

    claims = [Claim(1, owner="earlier", since_ns=1), Claim(1, owner="later", since_ns=2)]
    threads = [threading.Thread(target=wait, args=[claim]) for claim in claims]
    with budget.slot(Claim(1, owner="earlier"), threading.Event()):
        with budget.slot(Claim(1), threading.Event()):
            for thread in threads:
                thread.start()
            wait_for(lambda: len(budget._waiting) == 2, "two claims")
        for thread in threads:
            thread.join()
    assert started == ["later", "earlier"]


def test_shrinking_ends_and_two_cells_shrink_once():
    budget = Budget(8, 99)
    tried = budget.limits
    assert budget.shrink(tried, threaded=False)
    assert budget.shrink(tried, threaded=False)
    assert budget.limits == (4, 1)
    assert [budget.shrink(budget.limits, threaded=False) for _ in range(3)] == [True, True, False]


def test_costs_are_remembered_but_not_those_of_cache_hits(tmp_path):
    def file(source, peak, seconds, cache=None):
        step = CompileStep(name="cicc", started_at=0, seconds=1, cpu_seconds=seconds, peak_memory=peak, cache=cache)
        return CompiledFile(source=source, seconds=1, peak_memory=peak, threads=1, steps=(step,))

    one, other = Costs(tmp_path / "costs"), Costs(tmp_path / "costs")
    one.learn([file("big.cu", 10 * GB, 5)])
    other.learn([file("small.cu", GB, 60), file("big.cu", 1000, 0, cache="local")])
    costs = Costs(tmp_path / "costs")
    assert [costs.peak(name, "cicc") // GB for name in ("big.cu", "small.cu", "new.cu")] == [11, 1, 10]
    assert [costs.seconds(name) for name in ("big.cu", "small.cu", "new.cu")] == [5, 60, 60]


def test_the_least_recently_used_steps_are_trimmed(tmp_path):
    cache = StepCache(tmp_path / "steps", None)
    for key in ("used", "idle"):
        cache.keep(key, {}, {"object": os.urandom(10_000)}, b"", 1)
    for path in (tmp_path / "steps").iterdir():
        os.utime(path, (0, 0))
    assert cache.find("used", lambda _: True)
    cache.trim(15_000)
    assert [bool(cache.find(key, lambda _: True)) for key in ("used", "idle")] == [True, False]


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/job",
            "sys/fs/cgroup/pod/memory.max": 4 * GB,
            "sys/fs/cgroup/pod/memory.stat": f"anon {GB}\nfile {2 * GB}",
            "sys/fs/cgroup/pod/job/memory.max": "max",
            "sys/fs/cgroup/pod/job/cpu.max": "50000 100000",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GB,
            "sys/fs/cgroup/memory/memory.stat": f"total_rss {GB}",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 100000,
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
        },
    ],
    ids=["v2", "v1"],
)
def test_cgroup_limits(tmp_path, files):
    for name, text in {"proc/meminfo": f"MemAvailable: {64 << 20} kB", **files}.items():
        append(tmp_path / name, str(text))
    assert (usable_cores(tmp_path), usable_memory(tmp_path)) == (1, 3 * GB)
