import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from actions import Run

import kbuild as api
from kbuild.errors import UsageError
from kbuild.scaffold.pipelines import own_requirement
from kbuild.shipped import DEFAULT_LOCK
from support import ROOT, append, build, commit_all, git, kbuild, new_cache, replace

WORKFLOW = ROOT / ".github/workflows/release.yml"
TOOLS = Path(sys.executable).parent


@pytest.fixture
def two_families(releasable):
    """The project has one tiny kernel and no torch, because these tests are about what passes between the jobs."""
    (releasable / "kbuild.toml").write_text('[matrix]\nsm = [80, 90]\ncuda = "13.0"\ntorch = []\n')
    shutil.copy(DEFAULT_LOCK, releasable)
    shutil.rmtree(releasable / "tests/benchmarks")
    append(releasable / "CMakeLists.txt", "set_target_properties(_C PROPERTIES CUDA_RUNTIME_LIBRARY Static)")
    (releasable / "kernels/binding.cpp").write_text("")
    (releasable / "kernels/scale_add.cu").write_text("__global__ void kernel() {}")
    (releasable / "python/demo/__init__.py").write_text("")
    commit_all(releasable)
    return releasable


@pytest.fixture
def on_path(tmp_path, toolchain):
    """A PATH whose `python -m venv` makes an environment that has this kbuild already.

    So the workflow's own pip command runs, and finds nothing to download.
    """
    folder = tmp_path / "bin"
    append(folder / "python3", f'#!/bin/sh\nexec {sys.executable} "$@"')
    append(folder / "python", f'#!/bin/sh\nmkdir -p "$4/bin" && ln -s {TOOLS}/pip {TOOLS}/kbuild "$4/bin"')
    for path in folder.iterdir():
        path.chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}", "PIP_NO_INDEX": "1"}


def untested(store, sm):
    (machine,) = api.select("demo", store=store, sm=sm).machines.values()
    return machine.untested


def test_the_workflow_and_its_example_pass_actionlint(programs, tmp_path):
    example = (ROOT / "docs/ci.md").read_text().split("```yaml\n")[1].partition("```")[0]
    append(tmp_path / ".github/workflows/caller.yml", example)
    shutil.copy(WORKFLOW, tmp_path / ".github/workflows/kbuild-jobs.yml")
    git(tmp_path, "init", "-q")
    subprocess.run([programs / "actionlint", "-shellcheck", programs / "shellcheck"], cwd=tmp_path, check=True)


def test_init_writes_a_github_workflow_that_passes_actionlint(programs, tmp_path):
    git(tmp_path, "init", "-q")
    report = kbuild("init", tmp_path / "in here/demo", "--ci=github", "--json").json
    assert report["pipeline"] == [f"../../.github/workflows/kbuild{name}.yml" for name in ("", "-jobs")]
    subprocess.run([programs / "actionlint", "-shellcheck", programs / "shellcheck"], cwd=tmp_path, check=True)
    (job,) = yaml.safe_load((tmp_path / ".github/workflows/kbuild.yml").read_text())["jobs"].values()
    assert job["with"]["recipe"] == "in here/demo"
    assert (tmp_path / job["uses"]).read_text() == WORKFLOW.read_text()
    assert "already has .github/workflows/kbuild.yml" in kbuild("init", tmp_path / "b", "--ci=github", code=2).stderr
    assert not (tmp_path / "b").exists()


def test_init_adds_a_gitlab_pipeline_to_a_project_and_its_first_job_runs(project, on_path):
    report = api.init(project, ci="gitlab")
    assert report.files == (".gitlab-ci.yml", ".kbuild-defaults.yml")
    schema = [TOOLS / "check-jsonschema", "--builtin-schema=vendor.gitlab-ci"]
    subprocess.run([*schema, *report.files], cwd=project, check=True)
    main, defaults = (yaml.safe_load((project / name).read_text()) for name in report.files)
    script = "\n".join([*defaults["default"]["before_script"], main["plan"]["script"]])
    env = os.environ | on_path | main["variables"] | {"KBUILD_RUNS_ON": "h100=hopper"}
    unset = subprocess.run(["sh", "-ec", script], cwd=project, env=env, capture_output=True, text=True)
    assert "say what pip installs kbuild from" in unset.stderr
    subprocess.run(["sh", "-ec", script], cwd=project, env=env | {"REQUIREMENT": "kbuild"}, check=True)
    assert "hopper" in (project / "kbuild.yml").read_text()


@pytest.mark.parametrize(
    ("origin", "requirement"),
    [
        (
            {"url": "https://me:token@git.example/kbuild", "vcs_info": {"commit_id": "abc"}},
            "git+https://git.example/kbuild@abc",
        ),
        ({"url": "https://files.example/kbuild-1-py3-none-any.whl"}, "https://files.example/kbuild-1-py3-none-any.whl"),
        ({"url": "file:///home/me/kbuild-1-py3-none-any.whl"}, None),
        ({}, None),
    ],
)
def test_a_pipeline_installs_kbuild_from_where_this_one_came(tmp_path, monkeypatch, origin, requirement):
    append(tmp_path / "kbuild-1.dist-info/METADATA", "Name: kbuild\nVersion: 1")
    append(tmp_path / "kbuild-1.dist-info/direct_url.json", json.dumps(origin))
    monkeypatch.syspath_prepend(tmp_path)
    assert own_requirement() == (requirement and f"kbuild[cloud] @ {requirement}")


def test_the_workflows_jobs_share_only_artifacts(two_families, tmp_path, on_path, fake_gpus, keys):
    private, public = keys()
    store = tmp_path / "the store"
    cache = tmp_path / "the cache"

    def run(name, runs_on, *, protected=True, hopper=(), **inputs):
        runners = {"ubuntu-24.04": {}, "own,hopper": fake_gpus(90) | dict(hopper), "ampere": fake_gpus(80)}
        inputs |= {"kbuild": "kbuild", "store": str(store), "shared-cache": str(cache), "runs-on": runs_on}
        secrets = {"signing-key": private.read_text(), "store-variables": "UNUSED=a b=\n\n"}
        machines = {label: on_path | own for label, own in runners.items()}
        return Run(WORKFLOW, two_families, tmp_path / name, machines, inputs, secrets, protected)

    broken = run("broken", "h100=own,hopper", hopper={"FAKE_GPUS": ""}, untested="would waive it")
    expected = {"plan": "success", "build": "success", "test": "failure", "publish": "skipped"}
    assert broken.results == expected, broken.log

    shared = sorted(cache.rglob("*"))
    append(two_families / "python/demo/__init__.py", "# a pull request")
    commit_all(two_families)
    unwaived = run("unwaived", "", protected=False)
    assert (unwaived.results["test"], unwaived.results["publish"]) == ("skipped", "failure"), unwaived.log
    assert (sorted(cache.rglob("*")), store.exists()) == (shared, False)

    git(two_families, "reset", "-q", "--hard", "HEAD~")
    done = run("done", "h100=own, hopper\na100=ampere\n", untested="no Ada card; $(touch pwned)")
    assert set(done.results.values()) == {"success"}, done.log
    assert [pair for pair in done.ran if pair[0] == "test"] == [("test", "ampere"), ("test", "own,hopper")]
    assert (done.log.count("from the shared cache"), "compiling" in done.log) == (2, False)
    assert "::add-mask::a b=\n" in done.log
    assert "published" in (tmp_path / "done/job5/STEP_SUMMARY").read_text()
    assert "$(touch pwned)" in (tmp_path / "done/artifacts/kbuild-report/kbuild-release.html").read_text()
    wheels = sorted(store.rglob("*.whl"))
    assert api.verify(wheels, trust=public).verdict == "pass"
    assert (untested(store, 80), untested(store, 90)) == (("sm_89",), ())


# This clock moves only by what the wheel says that a call costs, so the test does not depend on this machine's speed.
BENCHMARK = """
import demo, itertools, pytest
ticks = itertools.count()
@pytest.mark.benchmark(timer=lambda: next(ticks) * demo.COST)
def test_speed(benchmark): benchmark.pedantic(int, rounds=3)
"""


def test_the_workflow_holds_back_a_release_that_a_gpu_runner_found_slower(two_families, tmp_path, on_path, fake_gpus):
    replace(two_families / "kbuild.toml", "[80, 90]", "[90]")
    append(two_families / "kbuild.toml", '[tests.benchmarks]\npath = "benchmarks"\nturns = 3')
    append(two_families / "tests/benchmarks/test_speed.py", BENCHMARK)
    machines = {"ubuntu-24.04": on_path, "hopper": on_path | fake_gpus(90)}
    inputs = {"kbuild": "kbuild", "store": str(tmp_path / "store"), "runs-on": "h100=hopper", "against": "stable"}
    append(two_families / "python/demo/__init__.py", "COST = 0.0010")
    commit_all(two_families)
    api.publish(build(two_families, "--set-version=0.0.1")["path"], store=tmp_path / "store", untested="no GPU")

    append(two_families / "python/demo/__init__.py", "COST = 0.0011")
    commit_all(two_families)
    run = Run(WORKFLOW, two_families, tmp_path / "run", machines, inputs, {}, protected=True)
    assert (run.results["test"], run.results["publish"]) == ("success", "failure"), run.log
    assert re.search(r"speed: \S+::test_speed: .*\+10.0%", run.log), run.log
    assert len(list((tmp_path / "store").rglob("*.whl"))) == 1


def test_the_gitlab_pipeline_is_valid_and_its_jobs_release(two_families, tmp_path, on_path, fake_gpus):
    text = kbuild(
        "plan", "--format=gitlab", "--sm=90", "--runs-on=h100=hopper", "--recipe=kbuild.toml", cwd=two_families
    ).stdout
    append(tmp_path / "child.yml", text)
    subprocess.run(
        [TOOLS / "check-jsonschema", "--builtin-schema=vendor.gitlab-ci", tmp_path / "child.yml"], check=True
    )
    jobs = {name: job for name, job in yaml.safe_load(text).items() if "script" in job}
    artifacts = {}
    assert [job["stage"] for job in jobs.values()] == ["build", "test", "release"]
    for name, job in jobs.items():
        folder = tmp_path / job["stage"]
        git(tmp_path, "clone", "-q", two_families, folder)
        for earlier in job.get("needs", list(artifacts)):
            (folder / "dist").mkdir(exist_ok=True)
            for path in artifacts[earlier]:
                shutil.copy(path, folder / "dist")
        env = os.environ | {"PATH": f"{on_path['PATH']}:{TOOLS}", "KBUILD_STORE": str(tmp_path / "store")}
        env |= {"KBUILD_AGAINST": "stable"}  # A first release has nothing to be compared with.
        env |= {"KBUILD_CACHE_DIR": str(new_cache(folder / ".cache"))} | (fake_gpus(90) if "tags" in job else {})
        subprocess.run(["sh", "-ec", *job["script"]], cwd=folder, env=env, check=True)
        patterns = [f"{pattern}*" if pattern.endswith("/") else pattern for pattern in job["artifacts"]["paths"]]
        artifacts[name] = [path for pattern in patterns for path in folder.glob(pattern)]
        assert artifacts[name]
    assert untested(tmp_path / "store", 90) == ()


def test_a_large_matrix_is_shared_out_among_the_jobs_that_github_allows(project):
    matrix = {
        "sm": [80, 90, 100], "cuda": ["12.8", "12.9", "13.0"], "python": ["3.10", "3.11", "3.12", "3.13"],
        "torch": [f"2.{minor}.0" for minor in range(5, 12)], "cpu": ["x86_64", "aarch64"],
    }  # fmt: skip
    lines = "".join(f"{key} = {json.dumps(value)}\n" for key, value in matrix.items())
    (project / "kbuild.toml").write_text(f'[build]\nabi = "classic"\n[matrix]\n{lines}')
    cells = {cell.id: cell for cell in api.plan(project).cells}
    runs_on = ["80=a", "l40s=b", "gh200/aarch64=c", "10.3=d", "aarch64=arm,big"]
    builds = api.plan_pipeline("github", project, runs_on=runs_on)["include"]
    tests = api.plan_pipeline("github-tests", project, runs_on=runs_on)["include"]
    assert (len(cells), len(builds) <= 256, len(tests) <= 256) == (504, True, True)
    assert sorted(name for job in builds for name in job["cells"].split(",")) == sorted(cells)
    assert {job["runs-on"] for job in builds} == {("ubuntu-24.04",), ("arm", "big")}
    assert {job["name"] for job in tests} <= {job["name"] for job in builds}
    routes = {
        (*job["runs-on"], cells[name].archs[0], cells[name].cpu) for job in tests for name in job["cells"].split(",")
    }
    assert routes == {("a", "80", "x86_64"), ("b", "80", "x86_64"), ("c", "90a", "aarch64"), ("d", "100f", "x86_64")}
    some = builds[7]
    assert [cell.id for cell in api.plan(project, sm=some["sm"], cell=some["cells"]).cells] == some["cells"].split(",")


@pytest.mark.parametrize(
    ("format", "runs_on", "said"),
    [
        ("jenkins", [], "gitlab"),
        ("github", ["h100"], "names no runner"),
        ("gitlab", ["h100=$(x)"], "names no runner"),
        ("github", ["h100=a", "h200=b"], "same kind as an earlier entry"),
        ("github", ["h10o=x"], "did you mean 'h100'"),
    ],
)
def test_bad_plans(project, format, runs_on, said):
    with pytest.raises(UsageError, match=said):
        api.plan_pipeline(format, project, runs_on=runs_on)


def test_a_pipeline_cannot_be_printed_as_a_report(project):
    assert "exclude each other" in kbuild("plan", "--format=github", "--json", cwd=project, code=2).stderr
