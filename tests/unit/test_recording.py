"""What `kbuild record` does with the calls that it saw."""

import shutil
import sys

import pytest

import kbuild as api
from kbuild.backends.tilelang.recording import add_to_list, problem_with
from kbuild.errors import FailedError, UsageError
from kbuild.model.tilelang import Recorded
from support import PROJECTS


def call_of(module, line):
    return Recorded(module=module, name="kernel", imports=(f"from {module} import kernel",), line=line)


@pytest.mark.parametrize(
    "text",
    [
        b'from pack.a import kernel\nkernel(\n    mode="fast",\n)\n',
        b"\xef\xbb\xbffrom pack.a import kernel\r\nkernel(mode='fast')",
    ],
)
def test_only_new_calls_are_added_however_the_file_was_formatted(tmp_path, text):
    path = tmp_path / "list.py"
    path.write_bytes(text)
    calls = [call_of("pack.a", "kernel(mode='fast')"), call_of("pack.b", "kernel(mode='fast')")]
    assert add_to_list(path, calls) == ("kernel(mode='fast')",)
    assert path.read_bytes().startswith(text)
    assert path.read_text().endswith("\n\nfrom pack.b import kernel\n\nkernel(mode='fast')\n")
    assert add_to_list(path, calls) == ()


@pytest.mark.parametrize(
    ("module", "is_own"),
    [("pack", True), ("pack.a", True), ("other.a", False), ("tests.test_a", False), ("__main__", False)],
)
def test_only_the_projects_own_packages_are_listed(module, is_own):
    sources = ["src/pack/__init__.py", "src/pack/a.py", "tests/test_a.py", "__main__.py"]
    assert (problem_with(call_of(module, "kernel()"), sources) == "") == is_own


def test_the_environments_own_sitecustomize_still_runs_and_a_run_with_no_call_fails(tmp_path, monkeypatch):
    project = shutil.copytree(PROJECTS / "tilepack", tmp_path / "tilepack")
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.wanted_code = 7\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(FailedError, match="exited with 7, and no call of a factory was seen"):
        api.record([sys.executable, "-c", "import sys; sys.exit(sys.wanted_code)"], project)


def test_a_broken_list_is_refused_before_the_run(tmp_path):
    project = shutil.copytree(PROJECTS / "tilepack", tmp_path / "tilepack")
    (project / "specialisations.py").write_text("kernel(")
    with pytest.raises(UsageError, match="not valid Python"):
        api.record(["no-such-program"], project)
