"""Single compiles through the launcher, in the real sandbox: the same bytes as plain nvcc, and no stale result."""

import contextlib
import dataclasses
import json
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest

import kbuild as api
from kbuild.errors import FailedError
from kbuild.model.cells import Selection
from kbuild.model.events import ignore
from kbuild.planning.jobs import plan_jobs
from kbuild.planning.load import load_project
from kbuild.runners.choose import RunnerChoice
from kbuild.workspace.budget import Budget
from kbuild.workspace.supervise import run_build
from kbuild.workspace.tools import ToolchainPool
from kbuild.workspace.workspace import Session, open_workspace

pytestmark = pytest.mark.toolchain

LAUNCH = "/kbuild/tools/launch /kbuild/tools"
NVCC = "/opt/kbuild/bin/nvcc --pre-include=/kbuild/tools/unit.h -DKBUILD_UNIT=unit -Xcompiler=-fPIC"
CXX = "/opt/kbuild/bin/c++"
AMPERE = "-gencode=arch=compute_80,code=sm_80"
HOPPER = "-gencode=arch=compute_90a,code=sm_90a"
AS_TORCH_QUOTES = "--compiler-options \"'-fPIC'\" --use_fast_math"
KERNEL = """
namespace { __global__ void scale(float* x) { x[threadIdx.x] *= FACTOR; } }
void start(float* x) { scale<<<1, 32>>>(x); }
"""


class Shell:
    """Runs scripts in a cell's build folder as a build system would."""

    def __init__(self, workspace):
        self.workspace = workspace
        self.folder = workspace.build_folder

    def write(self, **files):
        for name, text in files.items():
            path = self.folder / name.replace("__", "/").replace("_", ".")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

    def __call__(self, script):
        def start(jobs):
            self.offered = jobs
            return ["bash", "-ec", script]

        return run_build(self.workspace, start, lambda failure: FailedError("failed", output=failure.log)).files

    def compile(self, command):
        """Return the names of the slow steps that had to run."""
        (self.file,) = self(f"{LAUNCH} {command}")
        return sorted(step.name for step in self.file.steps if not step.cache and not is_quick(step))

    def log(self):
        return (self.workspace.folder / "build.log").read_text()


def is_quick(step):
    return step.name in ("nvcc --dryrun", "preprocess", "module id", "fatbinary")


@pytest.fixture
def open_shell(tmp_path, cold_cache):
    with contextlib.ExitStack() as stack:
        toolchains = stack.enter_context(ToolchainPool(ignore))

        def make(name="one", budget=None):
            api.init(tmp_path / name / "demo")
            project = load_project(tmp_path / name / "demo/kbuild.toml")
            (job,) = plan_jobs(project, Selection(sm=["90"]), RunnerChoice("auto"), ignore)
            session = Session(budget=budget or Budget(2, 8 << 30), notify=ignore)
            return Shell(stack.enter_context(open_workspace(job, toolchains.tools_for(job), session)))

        yield make


@pytest.fixture
def shell(open_shell):
    return open_shell()


@pytest.mark.parametrize(
    "flags",
    [
        f"{AMPERE} {HOPPER} -gencode=arch=compute_90a,code=compute_90a -O3 {AS_TORCH_QUOTES}",
        "-gencode=arch=compute_80,code=[sm_80,sm_86] -rdc=true -lineinfo -Xfatbin=-compress-all",
        f"{HOPPER} -lineinfo -g",
        "-gencode=arch=compute_90,code=lto_90 -rdc=true",
    ],
    ids=["three-targets", "relocatable", "lineinfo", "lto"],
)
def test_the_steps_give_the_object_of_plain_nvcc(shell, flags):
    shell.write(k_cu=f"{KERNEL}\nconst char* quoted = TEXT;")
    command = f"""{NVCC} {flags} -DFACTOR=2 {shlex.quote('-DTEXT="a b"')} -c /kbuild/build/k.cu"""
    assert "cudafe++" in shell.compile(f"{command} -o steps.o")
    # nvcc's temporary names are in the symbol table and the line tables, which no wheel keeps.
    shell(f"{command} -o plain.o; for name in steps plain; do c++ -shared -s $name.o -o $name.so; done")
    assert (shell.folder / "steps.so").read_bytes() == (shell.folder / "plain.so").read_bytes()


@pytest.mark.parametrize("first", ["", "int the_projects_own = 1;"], ids=["predicted", "mispredicted"])
def test_cicc_ends_up_with_the_real_module_id(shell, first):
    """Relocatable code has the module id in its symbols."""
    shell.write(k_cu=KERNEL, first_h=first)
    command = NVCC.replace("nvcc", "nvcc -include first.h") + f" {HOPPER} -rdc=true -DFACTOR=2 -c /kbuild/build/k.cu"
    ran = shell.compile(f"{command} -o steps.o")
    assert ran.count("cicc compute_90a") == (2 if first else 1)
    assert "module id" in [step.name for step in shell.file.steps]
    shell(f"{command} -o plain.o; for name in steps plain; do c++ -shared -s $name.o -o $name.so; done")
    assert (shell.folder / "steps.so").read_bytes() == (shell.folder / "plain.so").read_bytes()


def test_the_options_of_condas_python_do_not_keep_a_host_compile_from_being_shared(shell):
    shell.write(a_cpp="int a;")
    command = f"{CXX} -pthread -B /opt/kbuild/compiler_compat -c a.cpp -o a.o"
    assert [shell.compile(f"{command} {unused}") for unused in ("-DONE", "-DTWO")] == [["host compiler"], []]


def test_code_for_a_debugger_is_reproducible_although_plain_nvccs_is_not(shell):
    session = dataclasses.replace(shell.workspace.session, use_cache=False, splits_compiles=False)
    shell.workspace = dataclasses.replace(shell.workspace, session=session)
    shell.write(k_cu=KERNEL)
    shell(f"for name in a b; do {LAUNCH} {NVCC} {HOPPER} -G -DFACTOR=2 -c k.cu -o $name.o; done")
    assert (shell.folder / "a.o").read_bytes() == (shell.folder / "b.o").read_bytes()
    assert shell.compile(f"{NVCC} {HOPPER} -DFACTOR=2 -c k.cu -o k.o") == ["whole compile"]


@pytest.mark.parametrize(
    ("option", "also_made"),
    [("--keep", "k.ptx"), ("--time=times.csv", "times.csv"), ("'-DPRICE=\"$1\"'", "k.o")],
)
def test_a_command_that_is_not_understood_goes_to_nvcc_whole(shell, option, also_made):
    shell.write(k_cu=KERNEL)
    command = f"{NVCC} {HOPPER} {option} -DFACTOR=2 -c k.cu -o k.o"
    assert shell.compile(command) == ["whole compile"]
    made = (shell.folder / also_made).read_bytes()
    (shell.folder / also_made).unlink()
    assert shell.compile(command) == []
    assert (shell.folder / also_made).read_bytes() == made


def test_each_step_is_shared_by_the_commands_that_need_it(shell):
    def compile_for(archs, folder="a", extra=""):
        shell.write(**{f"{folder}__include__unused_h": ""})
        options = f"{archs} -Iinclude {extra} -c /kbuild/build/k.cu -o /kbuild/build/{folder}/k.o"
        (file,) = shell(f"cd {folder}; {LAUNCH} {NVCC} {options}")
        return sorted(step.name for step in file.steps if not step.cache and not is_quick(step))

    shell.write(k_cu=f'#include "framework.h"\n{KERNEL}', framework_h="#define FACTOR 2")
    assert compile_for(HOPPER) == ["cicc compute_90a", "cudafe++", "host compiler", "ptxas sm_90a"]
    assert compile_for(HOPPER, "b", "-DUNUSED") == []  # This is how the cell of another Python differs.
    assert compile_for(AMPERE) == ["cicc compute_80", "host compiler", "ptxas sm_80"]
    assert compile_for(f"{AMPERE} {HOPPER}") == ["host compiler"]
    shell.write(framework_h="#define FACTOR 2\ninline int unused() { return 1; }")
    assert compile_for(HOPPER) == ["cicc compute_90a", "cudafe++", "host compiler"]


def test_two_cells_that_need_a_step_at_once_run_it_once(open_shell):
    budget = Budget(4, 16 << 30)
    shells = [open_shell(name, budget) for name in ("one", "two")]
    for shell in shells:
        shell.write(k_cu=KERNEL)
    commands = [f"{NVCC} {HOPPER} -DFACTOR=2 -DCELL={cell} -c k.cu -o k.o" for cell in (1, 2)]
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(Shell.compile, shells, commands)
    assert sorted(first + second) == ["cicc compute_90a", "cudafe++", "host compiler", "ptxas sm_90a"]


EMBED = r'asm(".section .rodata\n.incbin \"data.bin\"\n.text");'
VALUE = "const char* value = VALUE;\n#ifndef VALUE\n#error\n#endif"
IF_THERE = '#define NAME "v.txt"\n#if __has_include(NAME)\n#include NAME\n#endif'
# Each case has its files, its options, the file that is then written, and what `why` says about that.
HIDDEN_INPUTS = {
    "incbin": ({"a_cpp": EMBED, "far__data_bin": "before"}, "", "far__data_bin", "far/data.bin changed"),
    "incbin-shadowed": ({"a_cpp": EMBED, "far__data_bin": "before"}, "", "near__data_bin", "near/data.bin is new"),
    "shadowed": (
        {"a_cpp": f"#include <v.h>\n{VALUE}", "far__v_h": '#define VALUE "before"'},
        "",
        "near__v_h",
        "is new",
    ),
    "system": (
        {"a_cpp": f'#define VALUE "before"\n#include <errno.h>\n{VALUE}'},
        "",
        "near__errno_h",
        "errno.h is new",
    ),
    "has-include": (
        {"a_cpp": f'#define VALUE "before"\n{IF_THERE}\n{VALUE}'},
        "",
        "v_txt",
        "v.txt is new",
    ),
    "response-file": ({"a_cpp": VALUE, "flags": "-DVALUE='\"before\"'"}, "@flags", "flags", "flags changed"),
}


@pytest.mark.parametrize(("files", "options", "edited", "reason"), HIDDEN_INPUTS.values(), ids=HIDDEN_INPUTS)
def test_whatever_the_compiler_read_or_looked_for_is_an_input(shell, files, options, edited, reason):
    command = f"{CXX} -w -Inear -Ifar {options} -c a.cpp -o a.o"
    shell.write(**files, near__unrelated="")
    assert shell.compile(command) != []
    shell.write(near__another_h="")
    assert shell.compile(command) == []
    assert b"before" in (shell.folder / "a.o").read_bytes()
    shell.write(**{edited: "-DVALUE='\"after\"'" if options else '#define VALUE "after"'})
    assert shell.compile(command) != []
    assert b"after" in (shell.folder / "a.o").read_bytes()
    assert reason in shell.file.reason


def test_the_same_text_in_another_folder_embeds_that_folders_file(shell):
    shell.write(a_cpp=EMBED, one__data_bin="first", two__data_bin="second")
    shell(f"for name in one two; do (cd $name; {LAUNCH} {CXX} -c /kbuild/build/a.cpp -o a.o); done")
    assert b"second" in (shell.folder / "two/a.o").read_bytes()


def test_a_variable_that_the_compiler_read_is_an_input(shell):
    shell.write(a_cpp=f"#include <v.h>\n{VALUE}", one__v_h='#define VALUE "first"', two__v_h='#define VALUE "second"')
    command = f"{LAUNCH} {CXX} -c a.cpp -o a.o"
    files = [shell(f"{variables} {command}")[0] for variables in ("CPATH=one", "CPATH=one UNREAD=1", "CPATH=two")]
    assert [file.cached for file in files] == [False, True, False]
    assert files[2].reason == "the variable CPATH changed"
    assert b"second" in (shell.folder / "a.o").read_bytes()


def test_a_cached_compile_repeats_its_warnings_and_its_list_of_headers(shell):
    shell.write(**{"a_cpp": '#include "a b.h"\n#warning look here', "a b_h": ""})
    for expected in (["host compiler"], []):
        assert shell.compile(f"{CXX} -MD -MT target -MF a.d -c a.cpp -o a.o") == expected
        listed = (shell.folder / "a.d").read_text()
        assert (listed.startswith("target: "), "/kbuild/build/a\\ b.h" in listed) == (True, True)
        (shell.folder / "a.d").unlink()
    assert shell.log().count("warning: #warning look here") == 2


def test_a_projects_own_compiler_is_never_cached(shell):
    shell.write(a_cpp="", cc=f'#!/bin/sh\nexec {CXX} "$@"')
    (shell.folder / "cc").chmod(0o755)
    assert [shell.compile("/kbuild/build/cc -c a.cpp -o a.o") for _ in range(2)] == [["whole compile"]] * 2


def test_a_planted_link_leads_nowhere_outside_the_sandbox(shell, tmp_path):
    (tmp_path / "outside").mkdir()
    shell.write(a_cpp="", out__unrelated="")
    assert shell.compile(f"{CXX} -c a.cpp -o out/a.o") != []
    shell(f"rm -r out; ln -s {tmp_path}/outside out")
    with pytest.raises(FailedError, match="No such file or directory"):
        shell.compile(f"{CXX} -c a.cpp -o out/a.o")
    assert list((tmp_path / "outside").iterdir()) == []


def all_at_once(*names):
    """This is a build system that starts every compile, and waits for them all."""
    starts = "".join(f"{LAUNCH} {CXX} -c {name}.cpp -o {name}.o & " for name in names)
    return f"{starts} for name in {' '.join(names)}; do wait -n || failed=1; done"


def test_the_slowest_file_starts_first_and_a_failure_stops_the_rest(open_shell):
    shell = open_shell(budget=Budget(1, 8 << 30))
    seconds = {"a": 1, "b": 2, "c": 60, "d": 30}
    costs = {f"{name}.cpp": {"host compiler": [cost, 1 << 20]} for name, cost in seconds.items()}
    (shell.workspace.object_cache / "costs.json").write_text(json.dumps(costs))
    shell.write(**{f"{name}_cpp": f"#include <string>\nstd::string {name};" for name in seconds})
    # The quickest file takes the only core first, and waits in a pipe until the others have queued up behind it.
    shell.write(a_cpp='#include "pipe"')
    first = f"mkfifo pipe; {LAUNCH} {CXX} -c a.cpp -o a.o & exec 3>pipe; rm pipe; touch pipe"
    files = shell(f"{first}; sleep 1 >&3 & exec 3>&-; {all_at_once(*'bcd')}; wait")
    assert shell.offered == 4
    assert [file.source for file in sorted(files, key=lambda file: file.steps[-1].started_at)][:2] == ["c.cpp", "d.cpp"]

    # This build does not mind a failure, so the compiles that were stopped must be made up for.
    (shell.workspace.object_cache / "costs.json").write_text(json.dumps(costs))
    shell.write(
        **{f"{name}_cpp": f"#include <string>\nstd::string new_{name};" for name in seconds} | {"c_cpp": "wrong"}
    )
    shell(all_at_once(*seconds))
    assert "kbuild stopped this compile" in shell.log()
    assert [b"new_" in (shell.folder / f"{name}.o").read_bytes() for name in "abd"] == [True] * 3
