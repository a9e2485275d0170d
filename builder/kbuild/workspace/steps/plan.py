"""The steps of one compile. A host compiler's command is split here, and nvcc's in `nvcc.py`."""

import posixpath
import re
from collections.abc import Mapping, Sequence

from msgspec import Struct

from kbuild.workspace.steps.launcher import Invocation

PREPROCESS = "preprocess"
HOST = "host compiler"

HOST_COMPILER = re.compile(r"([\w.]+-)*(cc|c\+\+|gcc|g\+\+)(-[\d.]+)?")
_HOST_SOURCE = re.compile(r"[^-].*\.(c|cc|cpp|cxx|c\+\+|C)", re.S)
# The effect of these options is all in the preprocessed text.
_PREPROCESSOR_OPTIONS = ("-I", "-D", "-U", "-isystem", "-iquote", "-idirafter", "-include", "-imacros")
_OTHER_OPTIONS_WITH_VALUES = ("-x", "-B", "--param", "--sysroot", "-isysroot", "-Xassembler")
# With these, the object depends on the current folder, on its own name, or on how the options were spelled.
_RECORDS_THE_COMMAND = re.compile(r"-g(?!0$)|-f(lto|profile|record-gcc|random-seed)|--coverage")
_NOT_UNDERSTOOD = re.compile(
    r"@|-$|-[ESM]$|-M[MGQ]$|-Wp,|-X(preprocessor|clang)|-save-temps|-f(syntax-only|preprocessed)"
)


class Step(Struct, frozen=True, kw_only=True):
    name: str
    arch: str = ""
    argv: tuple[str, ...]
    inputs: tuple[str, ...] = ()  # These are the outputs of earlier steps.
    outputs: tuple[str, ...] = ()
    # With its inputs, these words decide a step's result. A step that has none is quick, and is always run.
    key: tuple[str, ...] | None = None
    preprocessor: "Step | None" = None  # This step of a host compile gives the text that stands for its inputs.

    @property
    def label(self) -> str:
        return f"{self.name} {self.arch}".strip()


class Dependencies(Struct, frozen=True):
    """The file in which the build system wants a list of the headers."""

    file: str
    target: str


class Plan(Struct, frozen=True, kw_only=True):
    steps: tuple[Step, ...]
    env: Mapping[str, str]
    dependencies: Dependencies | None
    messages: bytes = b""  # What nvcc itself says about the command line.


def value_after(argv: Sequence[str], option: str) -> str:
    return argv[argv.index(option) + 1] if option in argv[:-1] else ""


def without_dependencies(argv: Sequence[str]) -> tuple[list[str], Dependencies | None]:
    """Take out the options that ask for a list of headers. kbuild writes that list itself."""
    others = []
    values = {}
    words = iter(argv)
    for word in words:
        if word in ("-MF", "--dependency-output"):
            values["file"] = next(words, "")
        elif word in ("-MT", "--dependency-target-name"):
            values["target"] = next(words, "")
        elif word in ("-MD", "-MMD", "--generate-dependencies-with-compile"):
            values["asked"] = word
        elif word != "-MP":
            others.append(word)
    if "asked" not in values:
        return list(argv), None
    output = value_after(argv, "-o")
    return others, Dependencies(values.get("file", f"{posixpath.splitext(output)[0]}.d"), values.get("target", output))


def dependency_text(dependencies: Dependencies, files: Sequence[str]) -> bytes:
    names = [re.sub(r"[ #]", r"\\\g<0>", name).replace("$", "$$") for name in (dependencies.target, *files)]
    return f"{names[0]}: {' '.join(names[1:])}\n".encode(errors="surrogateescape")


def host_step(argv: Sequence[str], cwd: str, scratch: str, inputs: Sequence[str] = ()) -> Step | None:
    """Return the step for `gcc -c`, or None if the command does anything else too."""
    output = value_after(argv, "-o")
    if not output or "-c" not in argv or any(map(_NOT_UNDERSTOOD.match, argv)):
        return None
    preprocess = [argv[0]]
    key = [argv[0]]
    operands = []
    words = iter(argv[1:])
    for word in words:
        takes_value = word in ("-o", *_PREPROCESSOR_OPTIONS, *_OTHER_OPTIONS_WITH_VALUES)
        group = [word, next(words, "")] if takes_value else [word]
        if not word.startswith("-"):
            operands.append(word)
        if word not in ("-c", "-o"):
            preprocess += group
            if not word.startswith(_PREPROCESSOR_OPTIONS):
                key += group
    if len(operands) != 1 or not _HOST_SOURCE.fullmatch(operands[0]):
        return None
    if any(map(_RECORDS_THE_COMMAND.match, argv)):
        key = [cwd, *argv]
    text = f"{scratch}/host.ii"
    preprocessor = Step(name=PREPROCESS, argv=(*preprocess, "-E", "-o", text), outputs=(text,))
    outputs = (posixpath.join(cwd, output),)
    return Step(
        name=HOST, argv=tuple(argv), inputs=tuple(inputs), outputs=outputs, key=tuple(key), preprocessor=preprocessor
    )


def plan_host(command: Invocation, scratch: str) -> Plan | None:
    argv, dependencies = without_dependencies(command.argv)
    if any(word.startswith("-M") for word in argv):
        return None
    step = host_step(argv, command.cwd, scratch)
    return Plan(steps=(step,), env=command.env, dependencies=dependencies) if step else None
