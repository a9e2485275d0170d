"""Splits an nvcc command into the steps that `nvcc --dryrun` lists. Whatever is not fully understood gives no plan."""

import os
import posixpath
import re
import shlex
from collections.abc import Sequence

from kbuild.model.sandbox import TEMP
from kbuild.workspace.steps.launcher import Invocation
from kbuild.workspace.steps.plan import (
    HOST_COMPILER,
    PREPROCESS,
    Plan,
    Step,
    host_step,
    value_after,
    without_dependencies,
)

# These options do nothing but change the steps' commands. Others, such as --keep and --time, make nvcc itself act.
_WITH_A_VALUE = re.compile(
    r"-[oxIDUOt]|--?(isystem|include|std|ccbin|target-dir|arch|code|gencode|rdc|maxrregcount|ftz|fmad|prec-div|prec-sqrt"
    r"|Xcompiler|Xptxas|Xcudafe|Xfatbin|Xcicc|Xlinker|Xnvlink|Werror|default-stream|cudart|diag-(suppress|error|warn)"
    r"|dopt|compress-mode|ftemplate-(backtrace-limit|depth)|static-global-template-stub|frandom-seed|include-path"
    r"|device-entity-has-hidden-visibility|(un)?define-macro|system-include|pre-include|optimize|compiler-bindir"
    r"|gpu-(architecture|code)|generate-code|relocatable-device-code|(compiler|ptxas)-options|threads)"
)
_SWITCH = re.compile(
    r"-[cgGw]|--?(compile|debug|device-debug|lineinfo|generate-line-info|m64|disable-warnings|use_fast_math|restrict"
    r"|expt-relaxed-constexpr|(expt-)?extended-lambda|extra-device-vectorization|res-usage|resource-usage|pthread"
    r"|forward-unknown-to-host-(compiler|linker)|allow-unsupported-compiler|no-compress|display-error-number)"
)
# These have their value attached, or are for the host compiler's warnings and code.
_ATTACHED = re.compile(r"-[IDUW].+|-O\d|-f(PIC|pic|openmp|visibility.*|no-.+)", re.S)
_TEMPORARY = re.compile(rf"(?P<folder>{TEMP}/)?(?P<name>tmpxft_[0-9a-f]{{8}}_[0-9a-f]{{8}}-\d+_[\w.+-]+)")
_QUOTED = re.compile(r"""["](?:[^"\\$`]|\\["\\])*"|'[^']*'""")
_PLAIN_WORDS = re.compile(r"[\w =+,./:@%-]*")
_VARIABLE = re.compile(r"(\w+)=(.*)")
# cicc writes these two files, and nothing reads them.
_UNUSED = (".cudafe1.c", ".cudafe1.gpu")
_SHARED_STUB = "unit.cudafe1.stub.c"
# With these options, cicc writes the current folder into the PTX.
_DEVICE_DEBUG = frozenset({"-g", "-generate-line-info"})


def dry_run_of(command: Invocation) -> Invocation | None:
    """Return the command that lists the steps, or None if there is an option that kbuild does not know."""
    argv = without_dependencies(command.argv)[0]
    try:
        added = [shlex.split(command.env.get(f"NVCC_{where}_FLAGS", "")) for where in ("PREPEND", "APPEND")]
    except ValueError:
        return None
    operands = _operands([*added[0], *argv[1:], *added[1]])
    # nvcc names its temporary files after the source, and gives those names to a shell.
    if operands is None or len(operands) != 1 or not re.fullmatch(r"[\w.+-]+", posixpath.basename(operands[0])):
        return None
    return Invocation((*argv, "--dryrun"), command.cwd, {**command.env, "TMPDIR": TEMP})


def _operands(args: Sequence[str]) -> list[str] | None:
    operands = []
    words = iter(args)
    for word in words:
        name, equals, _ = word.partition("=")
        if not word.startswith("-"):
            operands.append(word)
        elif _WITH_A_VALUE.fullmatch(name):
            if not equals:
                next(words, "")
        elif not _SWITCH.fullmatch(word) and not _ATTACHED.fullmatch(word):
            return None
    return operands


def plan_nvcc(command: Invocation, listing: bytes, scratch: str) -> Plan | None:
    """`listing` is the output of the dry run. The temporary files go into the folder `scratch`."""
    env = dict(command.env)
    commands = []
    messages = ""
    for line in os.fsdecode(listing).splitlines():
        text = line.removeprefix("#$ ")
        if text == line:
            if not line.startswith("nvcc warning"):
                return None
            messages += f"{line}\n"
        elif variable := _VARIABLE.fullmatch(text):
            env[variable[1]] = variable[2]
        elif not text.startswith("rm "):
            text = text.replace("$CICC_PATH/", f"{env.get('CICC_PATH')}/")
            # nvcc would hand this line to a shell, so it may hold nothing to which a shell gives a meaning.
            if not _PLAIN_WORDS.fullmatch(_QUOTED.sub("", text)):
                return None
            commands.append(shlex.split(text))
    steps = _steps(commands, command.cwd, scratch)
    if not steps:
        return None
    dependencies = without_dependencies(command.argv)[1]
    return Plan(steps=tuple(steps), env=env, dependencies=dependencies, messages=os.fsencode(messages))


def _stable_names(commands: Sequence[Sequence[str]]) -> dict[str, str]:
    """Name each temporary file after its role.

    nvcc's own names hold its process id, and depend on the other architectures of the command. The files include each
    other by name, so those names would keep cells from sharing a step.
    """
    names: dict[str, str] = {}
    for argv in commands:
        program = posixpath.basename(argv[0])
        files = [found["name"] for word in argv for found in _TEMPORARY.finditer(word)]
        for file in files:
            role = re.search(r"(cpp[14]\.ii|cudafe1\.[a-z.]+|fatbin\.c|[a-z_]+)$", file)
            ending = role[0] if role else file
            if program == "cicc" and ending not in ("module_id", "fatbin.c"):
                names[file] = f"{value_after(argv, '-arch')}.{ending}"
            elif program == "ptxas" and ending == "cubin":
                names[file] = f"{names.get(files[0])}.{_arch_of(argv)}.cubin"
            else:
                names.setdefault(file, f"unit.{ending}")
    return names


def _arch_of(argv: Sequence[str]) -> str:
    attached = [word.removeprefix("-arch=") for word in argv if word.startswith("-arch=")]
    return attached[0] if attached else value_after(argv, "-arch")


def _steps(commands: Sequence[Sequence[str]], cwd: str, scratch: str) -> list[Step] | None:
    names = _stable_names(commands)
    if not commands or len(set(names.values())) < len(names):
        return None
    # The host's code includes the stub that cicc writes for the last architecture. Under one name for all
    # architectures, that lets every family share cudafe++'s step.
    stub = next((value_after(argv, "--stub_file_name") for argv in commands if argv[0].endswith("cudafe++")), "")
    own_stub = f"{scratch}/{names.get(stub)}"
    names[stub] = _SHARED_STUB

    def renamed(found: re.Match[str]) -> str:
        return (f"{scratch}/" if found["folder"] else "") + names[found["name"]]

    steps = []
    made: list[str] = []
    for original in commands[:-1]:
        argv = tuple(_TEMPORARY.sub(renamed, word) for word in original)
        # A name with no folder is one that the step writes into an #include, and is neither read nor written.
        files = [renamed(found) for word in original for found in _TEMPORARY.finditer(word) if found["folder"]]
        inputs = tuple(file for file in files if file in made)
        outputs = tuple(file for file in files if file not in made and not file.endswith(_UNUSED))
        program = posixpath.basename(argv[0])
        if program in ("cudafe++", "cicc", "ptxas"):
            key = tuple(own_stub if word == f"{scratch}/{_SHARED_STUB}" else word for word in argv)
            if _DEVICE_DEBUG.intersection(argv):
                key = (cwd, *key)
            steps.append(Step(name=program, arch=_arch_of(argv), argv=argv, inputs=inputs, outputs=outputs, key=key))
        elif program == "fatbinary":
            steps.append(Step(name=program, argv=argv, inputs=inputs, outputs=outputs))
        elif HOST_COMPILER.fullmatch(program) and "-E" in argv and not inputs:
            steps.append(Step(name=PREPROCESS, argv=argv, outputs=outputs))
        else:
            return None
        made += outputs
    last = [_TEMPORARY.sub(renamed, word) for word in commands[-1]]
    host = host_step(last, cwd, scratch, made) if HOST_COMPILER.fullmatch(posixpath.basename(last[0])) else None
    return [*steps, host] if host and made else None
