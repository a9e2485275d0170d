"""The daily loop: an editable install, an editor, warnings and profiles. The projects need no torch, to be quick."""

import json
import shutil
import signal
import subprocess
import sys

import pytest

import kbuild as api
from kbuild.developing.editable import source_of_each_module
from kbuild.model.diagnostics import without_repeats
from kbuild.shipped import DEFAULT_LOCK
from kbuild.workspace.messages import read_messages
from support import KBUILD, append, build, compiled, kbuild, read_zip, replace, sha256, unavailable

pytestmark = pytest.mark.toolchain

KERNEL = """#include <vector>
#include "value.h"
__global__ void fill(int* out) {
  int local_value = VALUE + threadIdx.x;
  out[threadIdx.x] = local_value;
}
void start(int* out) { fill<<<1, 32>>>(out); }
extern "C" __attribute__((visibility("default"))) int value() {
  std::vector<int> host_values{VALUE};
  return host_values[0];
}"""
PACKAGE = """import ctypes, pathlib
from . import words
library = ctypes.CDLL(str(pathlib.Path(__file__).resolve().with_name("_C.so")))"""
FILES = {
    "pyproject.toml": '[project]\nname = "daily"\nversion = "1"',
    "kernels/fill.cu": KERNEL,
    "kernels/other.cpp": '#include "value.h"\nint other() { return 0; }',
    "kernels/value.h": "#pragma once\n#define VALUE 1",
    "python/daily/__init__.py": PACKAGE,
    "python/daily/words.py": 'WORD = "first"',
}
CMAKE = """cmake_minimum_required(VERSION 3.25)
project(daily LANGUAGES CXX CUDA)
include(Kbuild)
kbuild_add_extension(_C SOURCES kernels/*.cpp kernels/*.cu)"""
SETUP = """import setuptools, subprocess
for command in ("nvcc -O3 -Xptxas -O3 -Xcompiler -fPIC -c kernels/fill.cu -o fill.o",
                "c++ -fPIC -c kernels/other.cpp -o other.o",
                "c++ -shared -s fill.o other.o -lcudart_static -ldl -lrt -lpthread -o python/daily/_C.so"):
    subprocess.run(command.split(), check=True)
setuptools.setup(package_dir={"": "python"}, packages=["daily"], package_data={"": ["*.so"]})"""


def write(folder, backend="cmake"):
    own = {"CMakeLists.txt": CMAKE} if backend == "cmake" else {"setup.py": SETUP}
    recipe = f'[matrix]\nsm = [80, 90]\ntorch = []\n[build]\nbackend = "{backend}"'
    for name, text in (FILES | own | {"kbuild.toml": recipe}).items():
        append(folder / name, text)
    shutil.copy(DEFAULT_LOCK, folder)
    return folder


@pytest.fixture
def daily(tmp_path):
    return write(tmp_path / "my project")


@pytest.fixture
def env(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    return tmp_path / "env"


def develop(project, env, *args, **options):
    return kbuild("develop", "--sm=90", "--json", *args, cwd=project, env={"VIRTUAL_ENV": env}, **options).json


def run(env, code, cwd="/"):
    done = subprocess.run([env / "bin/python", "-c", code], cwd=cwd, capture_output=True, text=True)
    return (done.stdout + done.stderr).strip()


SHOW = "import daily; print(daily.library.value(), daily.words.WORD)"


def check_with_clangd(path):
    clangd = shutil.which("clangd-19") or shutil.which("clangd") or unavailable("clangd")
    # Only the parsing is of interest. Without --check-lines, clangd also tries each of its refactorings on each token.
    return subprocess.run([clangd, f"--check={path}", "--check-lines=1"], capture_output=True, text=True)


@pytest.mark.parametrize("backend", ["cmake", pytest.param("pep517", marks=pytest.mark.network)])
def test_the_loop_of_edits(tmp_path, env, backend):
    project = write(tmp_path / "my project", backend)
    before = {path for path in env.rglob("*") if path.is_file()}
    assert develop(project / "kernels", env)["changed"]
    # The project's own package, which has no library, must not hide the installed one.
    assert run(env, SHOW, cwd=project / "python") == "1 first"
    assert not develop(project / "kernels", env)["changed"]

    replace(project / "python/daily/words.py", '"first"', '"second"\nclass Added: pass\ndef fail(): 1 / 0')
    append(project / "python/daily/new.py", "NEW = 3")
    assert run(env, f"{SHOW}; import daily.new; print(daily.new.NEW)") == "1 second\n3"
    assert run(env, "import daily, inspect; print(inspect.getsource(daily.words.Added))") == "class Added: pass"
    assert f'File "{project}/python/daily/words.py", line 3' in run(env, "import daily; daily.words.fail()")
    assert "True" in run(env, "import daily, sys; print('daily._kbuild_guard' in sys.modules)")

    replace(project / "kernels/fill.cu", "host_values{VALUE}", "host_values{VALUE + 1}")
    assert develop(project, env)["compiled"] == ["kernels/fill.cu"]
    assert run(env, SHOW) == "2 second"

    entries = json.loads((project / "compile_commands.json").read_text())
    assert sorted(entry["file"] for entry in entries) == [
        f"{project}/kernels/{name}" for name in ("fill.cu", "other.cpp")
    ]
    assert not [word for entry in entries for word in entry["arguments"] if word.startswith(("/kbuild", "/opt/kbuild"))]
    for name in ("fill.cu", "other.cpp"):
        checked = check_with_clangd(project / "kernels" / name)
        assert checked.returncode == 0, checked.stderr

    append(project / "kernels/fill.cu", "int broken = undeclared;")
    assert f"{project}/kernels/fill.cu(" in develop(project, env, code=1)["error"]["output"]
    assert "undeclared identifier" in check_with_clangd(project / "kernels/fill.cu").stderr
    assert run(env, SHOW) == "2 second"

    (project / "python/daily/words.py").unlink()
    assert "ImportError" in run(env, SHOW)
    pip = [sys.executable, "-m", "pip", "--python", env / "bin/python"]
    assert str(project) in subprocess.check_output([*pip, "list", "--editable"], text=True)
    subprocess.run([*pip, "uninstall", "--yes", "--quiet", "daily"], check=True)
    assert {path for path in env.rglob("*") if path.is_file() and path.name != ".lock"} == before
    assert "No module named 'daily'" in run(env, SHOW)


def test_watching_goes_on_after_a_failure(daily, env):
    argv = [*KBUILD, "develop", "--watch", "--python", env]
    with subprocess.Popen(argv, cwd=daily, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as child:

        def said_until_it_waits():
            return "".join(iter(lambda: line if "Ctrl-C ends" not in (line := child.stdout.readline()) else "", ""))

        try:
            assert "this machine has no GPU, so the family 80" in said_until_it_waits()
            replace(daily / "kernels/value.h", "VALUE 1", "VALUE wrong")
            assert "did not compile" in said_until_it_waits()
            replace(daily / "kernels/value.h", "wrong", "5")
            assert "installed daily" in said_until_it_waits()
            assert run(env, SHOW) == "5 first"
        finally:
            child.send_signal(signal.SIGINT)
            child.communicate()
    assert child.returncode == 130


def test_which_source_a_module_of_the_wheel_comes_from(tmp_path):
    texts = {"empty": "", "a": "a", "generated": "version = 1"}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    empty, a = sha256(tmp_path / "empty"), sha256(tmp_path / "a")
    files = {"pkg/__init__.py": "empty", "pkg/a.py": "a", "pkg/sub/__init__.py": "empty", "pkg/version.py": "generated"}
    sources = {"docs/__init__.py": empty, "lib/__init__.py": empty, "lib/a.py": a, "lib/sub/__init__.py": empty}
    found = source_of_each_module(
        {name: tmp_path / file for name, file in files.items()}, sources | {"lib/version.py": a}
    )
    assert found == {
        "pkg/__init__.py": "lib/__init__.py",
        "pkg/a.py": "lib/a.py",
        "pkg/sub/__init__.py": "lib/sub/__init__.py",
    }


SPILLS = """__global__ void __launch_bounds__(1024, 2) greedy(float* x) {
  float values[48];
#pragma unroll
  for (int i = 0; i < 48; i++) values[i] = x[i * 999 + threadIdx.x];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 48; i++) x[i * 777 + threadIdx.x] = values[47 - i] * values[i / 2];
}"""


def test_warnings_are_shown_once_and_from_the_cache_too(daily):
    append(daily / "kernels/value.h", "#warning in every file")
    append(daily / "kernels/fill.cu", f"__global__ void idle() {{ int never_used; }}\n{SPILLS}")
    append(daily / "CMakeLists.txt", "target_compile_options(_C PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=-v>)")
    for expected in ("built", "cached"):
        result = kbuild("build", "--sm=80", cwd=daily / "python")
        assert (result.stdout.count(f"{expected:7}../dist/daily"), "/kbuild/" in result.text) == (1, False)
        said = result.stderr
        assert said.count("../kernels/value.h:3: warning: #warning in every file") == 1
        assert said.count('../kernels/fill.cu:12: warning: variable "never_used" was declared') == 1
        assert said.count("ptxas: Value of threads per SM") == 1
        assert said.count("Compiling entry function '_Z4fillPi' for 'sm_89'") == 1
        assert "../kernels/fill.cu: note: a kernel spills registers\n  greedy for sm_80: " in said
        progress = [line.partition(" [")[0] for line in said.splitlines() if line.startswith("cu130")]
        assert len(progress) == len(set(progress))
        assert not any("/kbuild/" in line for line in progress)
    append(daily / "kbuild.toml", 'warnings = "error"')
    error = build(daily, sm=80, code=1)["error"]
    assert error["message"] == "the compilers gave 3 warnings, so no wheel was written"
    assert f"{daily}/kernels/value.h:3: warning" in error["output"]


def test_the_messages_of_each_tool():
    output = """\
nvcc warning : Support for offline compilation for architectures prior to 'sm_75' will be removed
In file included from a.cu:1:
inc/t.h: In instantiation of 'void f() [with T = int]':
a.cu:3:5:   required from here
inc/t.h:2:7: warning: unused variable 'x' [-Wunused-variable]
    2 |   int x;
      |       ^
ptxas /tmp/a.ptx, line 9; warning : Instruction 'vote' is deprecated
ptxas info    : Compile time = 1.5 ms
/b/a.cu(7): warning #177-D: variable "y" was declared but never referenced
    int y;

Remark: The warnings can be suppressed with "-diag-suppress <warning-number>"
inc/t.h:2:7: warning: unused variable 'x' [-Wunused-variable]
"""
    found = without_repeats(read_messages(output, "a.cu", "/b"))
    assert [(each.place, each.message[:14], each.context.count("\n")) for each in found] == [
        ("/b/a.cu", "nvcc: Support ", 0),
        ("/b/inc/t.h:2", "unused variabl", 4),
        ("/b/a.cu", "ptxas: Instruc", 0),
        ("/b/a.cu:7", 'variable "y" w', 0),
    ]


def library_of(cell):
    return read_zip(cell["path"])["daily/_C.so"]


def test_lineinfo_is_the_releases_code_with_line_numbers(daily, sandboxed, tmp_path):
    cells = {profile: build(daily, "--profile", profile) for profile in ("release", "lineinfo")}
    assert cells["lineinfo"]["wheel"] == "daily-1+cu130.lineinfo.sm90-py3-none-manylinux_2_28_x86_64.whl"
    dump = "cuobjdump -xelf all a.so >/dev/null; for cubin in *.cubin; do nvdisasm --print-code {} $cubin; done"
    release, lineinfo = (
        sandboxed(dump.format("") + "| grep '/\\*0'", a_so=library_of(cell)) for cell in cells.values()
    )
    assert "EXIT" in release
    assert release == lineinfo
    assert 'File "/proc/self/cwd/kernels/fill.cu", line 5' in sandboxed(
        dump.format("-g"), a_so=library_of(cells["lineinfo"])
    )
    assert [build(daily, "--profile", profile)["status"] for profile in cells] == ["cached"] * 2
    assert "use --profile debug" in kbuild("build", "--sm=90", "--debug", cwd=daily).stderr
    assert "did you mean 'lineinfo'" in kbuild("build", "--profile=line-info", cwd=daily, code=2).stderr

    # A store may hold such a wheel, but nobody gets it by accident.
    store = tmp_path / "store"
    assert len(api.publish(daily / "dist", store=store, untested="no GPU").wheels) == 1
    api.publish(cells["lineinfo"]["path"], store=store, untested="no GPU")
    for profile, cell in cells.items():
        assert api.select("daily", store=store, sm=90, profile=profile).machines["local"].file == cell["wheel"]
    api.store_yank("daily", "1+cu130.sm90", store=store, reason="test")
    report = api.select("daily", store=store, sm=90)
    assert report.machines["local"] is None
    assert "only --profile lineinfo chooses" in str(report.rejected)


@pytest.mark.parametrize("backend", ["cmake", pytest.param("pep517", marks=pytest.mark.network)])
def test_a_debugger_finds_the_source_and_its_variables(tmp_path, env, sandboxed, backend):
    gdb = shutil.which("gdb") or unavailable("gdb")
    project = write(tmp_path / "my project", backend)
    assert ".debug.sm90" in develop(project, env, "--profile=debug")["version"]
    commands = ["set breakpoint pending on", "break fill.cu:10", "run", "info locals", "info source"]
    argv = [gdb, "--batch", "--nx", *(word for command in commands for word in ("-ex", command))]
    said = subprocess.run([*argv, "--args", env / "bin/python", "-c", SHOW], cwd="/", capture_output=True, text=True)
    assert "return host_values[0];" in said.stdout, said.stdout + said.stderr
    assert ("host_values = " in said.stdout, f"Located in {project}/kernels/fill.cu" in said.stdout) == (True, True)
    (library,) = env.rglob("_C.so")
    device = sandboxed(
        "cuobjdump -xelf all a.so; nvdisasm -g *fill*.cubin *.cubin 2>&1 || true; strings *.cubin",
        a_so=library.read_bytes(),
    )
    assert ("local_value" in device, f"{project}/kernels" in device) == (True, True)


def test_a_folder_gives_only_its_newest_version_to_publish(daily, tmp_path):
    def publish(**options):
        return kbuild(
            "publish", "dist", "--store", tmp_path / "store", "--untested=no GPU", "--json", cwd=daily, **options
        )

    for version in ("1.9", "1.10"):
        build(daily, "--set-version", version)
    result = publish()
    assert [wheel["file"].partition("+")[0] for wheel in result.json["wheels"]] == ["daily-1.10"]
    assert "published only if named: daily-1.9+" in result.stderr
    build(daily, "--set-version", "1.9.1")
    assert "has daily 1.10, but 1.9.1 was written there later" in publish(code=2).stderr


@pytest.mark.parametrize(("name", "cause"), [("a$b.cu", "$"), ("a,b.cu", ","), ("a;b.cpp", ";"), ("a$b,c.cpp", None)])
def test_odd_characters_in_a_sources_name(daily, name, cause):
    append(daily / "kernels" / name, "int odd() { return 1; }")
    cell = build(daily, code=None)
    if cause:
        assert f"kernels/{name}, because its path holds the character {cause}" in cell["error"]["message"]
    else:
        assert f"kernels/{name}" in compiled(cell)
