"""Tests of `kbuild release` on one machine."""

import json
import re
import subprocess
from pathlib import Path

import jsonschema
import pytest

import kbuild as api
from releases import bare_python, benchmark_result, receipt
from support import ROOT, append, commit_all, kbuild, replace

pytestmark = pytest.mark.toolchain


@pytest.fixture
def release(releasable, tmp_path, torch_python, fake_gpus):
    python = torch_python()

    def run(*args, gpus=(), code=0, **env):
        options = ["--store", tmp_path / "store", "--python", python, "--json", *args]
        report = kbuild("release", *options, cwd=releasable, env=fake_gpus(*gpus) | env, code=code).json
        jsonschema.validate(report, json.loads((ROOT / "manifests/release-report.schema.json").read_text()))
        assert (tmp_path / "store").exists() == (run.published or (code == 0 and "--dry-run" not in args))
        run.published = (tmp_path / "store").exists()
        return report

    run.published = False
    return run


def outcomes(report):
    """A star marks what ran this time."""
    tests = (test for cell in report["cells"] for test in cell["tests"])
    return {test["arch"]: test["status"] + "*" * bool(test["started_at"]) for test in tests}


def test_from_machine_to_machine_until_all_has_passed(release, releasable, tmp_path, cold_cache):
    first = release("--sm=80,90", gpus=(80, 90), code=3)
    assert outcomes(first) == {"80": "passed*", "89": "untested", "90a": "passed*"}
    assert "1 of 2 cells have untested code" in first["error"]["message"]

    cold_cache()
    for manifest in releasable.glob("dist/*.manifest.json"):
        replace(manifest, '"packaging": "', '"packaging": "1')
    failed = release("--sm=80,90", "--untested=a reason", gpus=(89,), FAILING="89", code=1)
    assert [cell["build"]["cache"] for cell in failed["cells"]] == ["out", "out"]
    assert outcomes(failed) == {"80": "passed", "89": "failed*", "90a": "passed"}
    assert outcomes(release("--sm=80,90", "--untested=a reason", code=1))["89"] == "failed"

    done = release("--sm=80,90", gpus=(89,))
    assert outcomes(done) == {"80": "passed", "89": "passed*", "90a": "passed"}
    assert [cell["published"]["action"] for cell in done["cells"]] == ["published"] * 2
    again = release("--sm=80,90", gpus=(80, 89, 90))
    assert set(outcomes(again).values()) == {"passed"}
    assert [cell["published"]["action"] for cell in again["cells"]] == ["unchanged"] * 2
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=releasable / "dist", check=True)
    assert api.select("demo", store=tmp_path / "store", sm=89).machines.popitem()[1].untested == ()


def test_a_receipt_counts_only_for_the_same_tests_and_no_lesser_suite(release, releasable):
    assert outcomes(release("--sm=90", "--dry-run", "--suite=bounded", gpus=(90,))) == {"90a": "passed*"}
    assert outcomes(release("--sm=90", "--dry-run")) == {"90a": "passed"}
    assert outcomes(release("--sm=90", "--suite=full", code=3)) == {"90a": "untested"}
    append(releasable / "tests/test_scale_add.py", "# another")
    commit_all(releasable)
    assert outcomes(release("--sm=90", code=3)) == {"90a": "untested"}
    assert release("--sm=90", "--untested=no GPU")["cells"][0]["published"]["untested"] == ["sm_90a"]


def test_a_failure_with_no_gpu_holds_back_a_release_as_it_does_a_publish(release, tmp_path):
    wheel = Path(release("--sm=90", code=3)["cells"][0]["build"]["path"])
    receipt(wheel, "9.0")
    receipt(wheel, "9.0", suite="cpu", verdict="fail", qualifies=False, gpu=None)
    (test,) = release("--sm=90", "--untested=a reason", code=1)["cells"][0]["tests"]
    with pytest.raises(api.FailedError, match="failed its cpu suite on a machine with no GPU") as caught:
        api.publish(wheel, store=tmp_path / "store", untested="a reason")
    assert (test["status"], test["error"]["message"]) == ("failed", caught.value.message)
    waived = release("--sm=90", "--waive-failures=a flaky mirror")
    assert outcomes(waived) == {"90a": "passed"}
    assert "which was waived: a flaky mirror" in waived["caveats"][0]
    assert "with failed tests waived" in Path(waived["page"]).read_text()


def test_only_the_fleets_gpus_are_asked_for_and_a_worse_release_is_held_back(release, releasable, tmp_path, browse):
    append(tmp_path / "fleet.toml", '[machines.a100]\ngpu = "A100"')
    options = ["--sm=80", "--fleet", tmp_path / "fleet.toml", "--against=stable"]
    first = release(*options, code=3)
    assert outcomes(first) == {"80": "untested", "89": "waived"}
    receipt(Path(first["cells"][0]["build"]["path"]), "8.0")
    first = release(*options)
    assert "stable has no earlier wheel to compare it with" in first["caveats"]
    (listed,) = api.store_list(store=tmp_path / "store").wheels
    assert (listed.untested, listed.untested_reason) == (("sm_89",), "no machine of the fleet loads this code")

    replace(releasable / "pyproject.toml", "0.1.0", "0.2.0")
    hungry = "__shared__ float s[9000]; s[at % 9000] = alpha; __syncthreads(); alpha = s[count % 9000];\n  if (at <"
    replace(releasable / "kernels/scale_add.cu", "if (at <", hungry)
    commit_all(releasable)
    (cell,) = release(*options, "--untested=no GPU", code=1)["cells"]
    regressions = [(found["kind"], found["name"]) for found in cell["comparison"]["regressions"]]
    assert regressions == [("occupancy", f"scale_add_kernel for sm_{arch}") for arch in (80, 89)]

    # The error's own table accepts the first regression, and a pattern accepts the second.
    table = cell["error"]["output"].partition("\n\n")[2]
    append(releasable / "kbuild.toml", table + "\n" + table.replace("scale_add_kernel for sm_80", "*sm_89"))
    commit_all(releasable)
    wheel = Path(cell["build"]["path"])
    receipt(wheel, "8.0")
    assert "no GPU to run the benchmarks of sm_80" in release(*options, code=3)["cells"][0]["error"]["message"]
    benchmark_result(wheel, Path(first["cells"][0]["build"]["path"]), "8.0", slowdown=0.1)
    assert "speed: test_speed[1]: " in release(*options, code=1)["cells"][0]["error"]["output"]
    benchmark_result(wheel, Path(first["cells"][0]["build"]["path"]), "8.0", slowdown=0.04)
    done = release(*options)
    assert done["cells"][0]["build"]["sha256"] == cell["build"]["sha256"]
    shown = browse(Path(done["page"]))
    for words in ("against 0.1.0 in stable", "a regression was accepted", "+4.0%", "for lack of a GPU, on sm_89"):
        assert words in shown


def test_debug_code_stops_a_release_and_a_publish_but_not_a_build(release, releasable, tmp_path):
    append(releasable / "CMakeLists.txt", "target_compile_options(_C PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-G>)")
    commit_all(releasable)
    (cell,) = release("--sm=90", "--untested=no GPU", code=1)["cells"]
    assert (cell["build"]["status"], cell["verify"]) == ("built", "fail")
    assert "built with -G" in cell["error"]["message"]
    with pytest.raises(api.FailedError, match="built with -G"):
        api.publish(cell["build"]["path"], store=tmp_path / "store", untested="no GPU")


@pytest.mark.network
def test_a_project_without_torch_from_its_sources_to_an_environment(tmp_path, toolchain, fake_gpus):
    project = tmp_path / "plain"
    api.init(project, template="ffi")
    for path in project.glob("tests/test_*.py"):
        path.write_text(
            "import plain, pytest, sys\n@pytest.mark.smoke\ndef test_it(): assert 'torch' not in sys.modules"
        )
    commit_all(project)
    append(tmp_path / "fleet.toml", '[machines.cuda12]\ngpu = "H100"\ntorch = "2.8.0+cu128"')
    python, site = bare_python(tmp_path / "env")
    options = ["--store", tmp_path / "store", "--python", python, "--json"]
    report = kbuild("release", "--sm=90", "--fleet=../fleet.toml", *options, cwd=project, env=fake_gpus(90)).json
    assert outcomes(report) == {"90a": "passed*"}
    assert report["cells"][0]["tests"][0]["receipt"]["torch"] == ""
    assert not list(site.iterdir())
    assert kbuild("install", "plain", *options, env=fake_gpus(90)).json["imported"] == ["plain"]
    assert [path.name for path in site.glob("*torch*")] == []


def test_a_suite_that_ran_nothing_is_not_waived_and_sees_no_credential(release, releasable):
    replace(releasable / "tests/test_scale_add.py", "assert os", "pytest.skip(str(os.getenv('AWS_SESSION_TOKEN'))); os")
    commit_all(releasable)
    report = release("--sm=90", "--untested=no Blackwell card", gpus=(90,), AWS_SESSION_TOKEN="hunter2", code=3)
    assert outcomes(report) == {"90a": "untested"}
    assert re.search("SKIPPED.*: None", report["cells"][0]["tests"][0]["error"]["output"])


def test_nothing_is_built_or_published_where_that_was_ruled_out(release, releasable, cold_cache):
    assert (
        "has no wheel" in release("--sm=90", "--no-build", "--untested=no GPU", code=1)["cells"][0]["error"]["message"]
    )
    assert "/proc/nowhere" in kbuild("release", "--report=/proc/nowhere/page.html", cwd=releasable, code=1).stderr
    assert not list(releasable.glob("dist/*.whl"))


def test_one_cell_that_fails_holds_back_all(release, releasable):
    append(releasable / "kernels/scale_add.cu", "#if __CUDA_ARCH__ == 890\n#error not on Ada\n#endif")
    commit_all(releasable)
    report = release("--sm=80,90", "--untested=no GPU", code=1)
    assert [cell["status"] for cell in report["cells"]] == ["failed", "waived"]
    assert "not on Ada" in Path(report["page"]).read_text()


def test_a_wheel_that_was_changed_in_the_folder_is_not_kept(release):
    (cell,) = release("--sm=90", code=3)["cells"]
    append(Path(cell["build"]["path"]), "more")
    (again,) = release("--sm=90", "--untested=no GPU")["cells"]
    assert (again["build"]["cache"], again["published"]["sha256"]) == ("local", cell["build"]["sha256"])


def test_a_machine_of_the_fleet_with_no_wheel(release):
    report = release("--sm=90", "--untested=no GPU", "--fleet", ROOT / "recipes/fleet.toml", code=1)
    assert "the fleet's a100" in report["error"]["message"]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"suite": "cpu"}, "cannot qualify"),
        ({"runner": "host"}, "container runner"),
        ({"channel": "Two Words"}, "cannot name a channel"),
        ({"key": "missing.pem"}, "signing key cannot be read"),
        ({"fleet": "missing.toml"}, "missing.toml"),
        ({"python": "missing"}, "no Python at missing"),
        ({"untested": " "}, "the reason cannot be used"),
        ({"store": "ftp://x/y"}, "no store of the kind"),
        ({"shared_cache": "ftp://x/y"}, "--shared-cache"),
        ({"against": "stabel"}, "did you mean 'stable'"),
        ({"against": "stable", "repository_url": "http://127.0.0.1:1/"}, "has no channels"),
        ({"waive_failures": ""}, "the reason cannot be used"),
        ({"report": "."}, "is a folder"),
        ({"ray": "local"}, "not a Ray cluster's address"),
    ],
)
def test_refusals_come_before_any_build(releasable, monkeypatch, options, said):
    monkeypatch.chdir(releasable)
    with pytest.raises(api.UsageError, match=said):
        api.release(**options)
    assert not (releasable / "dist").exists()


def test_uncommitted_changes_are_refused_at_once(releasable):
    append(releasable / "kernels/scale_add.cu", "// more")
    assert "commit them" in kbuild("release", cwd=releasable, code=1).stderr
    assert not (releasable / "dist").exists()


def test_the_page_and_the_summary_show_all_and_keep_text_as_text(release, releasable, browse, tmp_path):
    attack = "<img src=x onerror=alert(1)> | **b**"
    append(tmp_path / "fleet.toml", f'[machines."{attack}"]\ngpu = "H100"')
    append(releasable / "CMakeLists.txt", "target_link_options(_C PRIVATE -Wl,-rpath,/opt/elsewhere)")
    append(releasable / "kbuild.toml", f'[[waivers]]\ncode = "rpath-leak"\nreason = "{attack}"')
    commit_all(releasable)
    options = ["--sm=80,90", f"--untested={attack}", "--fleet", tmp_path / "fleet.toml"]
    report = release(*options, gpus=(90,), GITHUB_STEP_SUMMARY=tmp_path / "summary")

    shown = browse(Path(report["page"]))
    assert not re.search(r"<(img|script|link)|\bhref=", shown)
    sections = dict(re.findall(r'(?s)<h2 id="(\w+)">(.*?)(?=<h2|$)', shown))
    for name, words in {
        "cells": [report["cells"][1]["build"]["sha256"], "published"],
        "timeline": ['class="bar build"', 'class="bar test"'],
        "cache": [" of 2"],
        "size": ["sm_89", "sm_90a", " kB"],
        "findings": ["rpath-leak", "&lt;img"],
        "fleet": ["native", "sm90-py3", "passed", "&lt;img"],
        "kernel": ["launches were not observed"],
        "comparison": ["No earlier release was compared"],
        "receipts": ["Fake 90", "1 passed", "&lt;img"],
    }.items():
        assert [word for word in words if word not in sections[name]] == [], name
    assert "fails" not in sections["fleet"]
    headline = shown.partition("<h2")[0]
    for words in (
        "with tests waived",
        "channel stable of",
        "tests were waived for sm_80, sm_89: &lt;img",
    ):
        assert words in headline
    summary = (tmp_path / "summary").read_text().splitlines()
    assert summary[0] == r"### demo 0.1.0\: published, with tests waived"
    assert [line.count("|") for line in summary if line.startswith("|")] == [6] * 4
    assert r"waived for sm\_80, sm\_89\: \<img src=x onerror=alert(1)\> \| \*\*b" in summary[-1]


@pytest.mark.parametrize(
    ("variable", "start", "end"),
    [("GITHUB_ACTIONS", "::group::", "::endgroup::"), ("GITLAB_CI", "section_start:", "section_end:")],
)
def test_progress_is_folded_and_the_outcome_is_not(project, toolchain, tmp_path, variable, start, end):
    options = ["--sm=90", "--shared-cache", tmp_path / "absent", "--shared-cache-read-only"]
    append(project / "kernels/scale_add.cu", f"#error {variable}")
    before, inside, after = re.split(
        f"{start}|{end}", kbuild("build", *options, cwd=project, env={variable: "true"}, code=1).stderr
    )
    assert "warning" in before
    assert "configuring" in inside
    assert "did not compile" in after
