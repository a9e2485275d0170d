"""Describes all that a program can rely on in one version of kbuild.

`python interface.py SOURCE` prints the description as JSON. It introspects the kbuild that this Python imports, and
reads the manual, the schemas and the kernel library in the folder SOURCE. It has to work with every release.
"""

import ast
import importlib.metadata
import inspect
import json
import re
import sys
import typing
from pathlib import Path

import click
import msgspec
import yaml
from comparing import REQUIRED

import kbuild
from kbuild.cli.exits import BY_VERDICT, exit_code
from kbuild.model.events import Event
from kbuild.model.findings import CODES, WARNING_CODES

PACKAGE = Path(kbuild.__file__).parent


def describe_command(command):
    description = {REQUIRED: [], "help options": command.context_settings.get("help_option_names", [])}
    position = 0
    for parameter in command.params:
        names = [*parameter.opts, *parameter.secondary_opts]
        if isinstance(parameter, click.Argument):
            position += 1
            names = [f"argument {position}"]
        for name in names:
            description[name] = describe_parameter(parameter) | {"spellings": names}
        if parameter.required:
            description[REQUIRED].append(names[0])
    if isinstance(command, click.Group):
        if command.invoke_without_command:
            description["runs without a subcommand"] = True
        for name, subcommand in command.commands.items():
            description[name] = describe_command(subcommand)
    return description


def describe_parameter(parameter):
    facts = parameter.to_info_dict()
    variables = parameter.envvar or []
    description = {
        "is a flag": facts.get("is_flag", False),
        "repeats": parameter.multiple,
        "numbers of values": [1, "any"] if parameter.nargs == -1 else [parameter.nargs],
        "default": repr(facts["default"]),
        "variables": [variables] if isinstance(variables, str) else list(variables),
        "choices": list(facts["type"].get("choices", ())),
        "range": repr((facts["type"].get("min"), facts["type"].get("max"))),
    }
    if parameter.multiple and variables:
        description["separator in a variable"] = parameter.type.envvar_list_splitter
    return description


def describe_signature(signature):
    description = {REQUIRED: []}
    for position, parameter in enumerate(signature.parameters.values()):
        facts = {}
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            facts["position"] = position
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            facts["is a keyword"] = True
        if parameter.default is not parameter.empty:
            facts["default"] = getattr(parameter.default, "__name__", repr(parameter.default))
        elif facts:
            description[REQUIRED].append(parameter.name)
        description[parameter.name] = facts
    return description


def public_names(thing):
    return [name for name in dir(thing) if not name.startswith("_")]


def describe_error(error):
    return {
        "arguments": describe_signature(inspect.signature(error)),
        "bases": [base.__name__ for base in error.__mro__],
        "attributes": public_names(error("message")),
        "kind": error.kind,
        "exit code": exit_code(error.kind),
    }


def describe_type(info):
    """Describe a msgspec type as a dictionary with one key for each kind of value that it allows."""
    kinds = msgspec.inspect
    if isinstance(info, kinds.Metadata):
        return describe_type(info.type)
    if isinstance(info, kinds.UnionType):
        alternatives = {}
        for member in info.types:
            alternatives |= describe_type(member)
        return alternatives
    if isinstance(info, kinds.StructType | kinds.DataclassType | kinds.NamedTupleType):
        return {"object": describe_object(info)}
    if isinstance(info, kinds.CollectionType):
        return {"array": describe_type(info.item_type)}
    if isinstance(info, kinds.TupleType):
        return {"array": {str(index): describe_type(item) for index, item in enumerate(info.item_types)}}
    if isinstance(info, kinds.DictType):
        return {"mapping": describe_type(info.value_type)}
    if isinstance(info, kinds.LiteralType):
        return {type(info.values[0]).__name__: {"values": list(info.values)}}
    return {type(info).__name__.removesuffix("Type").lower(): {}}


def describe_object(info):
    description = {"attributes": public_names(info.cls), "keys that are always written": []}
    omits_defaults = isinstance(info, msgspec.inspect.StructType) and info.cls.__struct_config__.omit_defaults
    for field in info.fields:
        alternatives = describe_type(field.type)
        description[field.encode_name] = alternatives
        # A key that has become optional is still written for every value that it could have before.
        always_written = list(alternatives)
        if omits_defaults and not field.required:
            always_written = [kind for kind in alternatives if field.default is None and kind != "none"]
        description["keys that are always written"] += [f"{field.encode_name}: {kind}" for kind in always_written]
    return description


def describe_api():
    description = {"names": list(kbuild.__all__)}
    for name in kbuild.__all__:
        member = getattr(kbuild, name)
        if inspect.isclass(member):
            description[name] = describe_error(member)
        elif callable(member):
            description[name] = describe_signature(with_every_keyword(inspect.signature(member)))
    return description


def with_every_keyword(signature):
    """Spell out `**selectors`, which stands for the keywords of `plan` in kbuild 0.1."""
    parameters = dict(signature.parameters)
    if parameters.pop("selectors", None):
        for name, parameter in inspect.signature(kbuild.plan).parameters.items():
            parameters.setdefault(name, parameter)
    return signature.replace(parameters=parameters.values())


def describe_reports():
    description = {}
    for name in kbuild.__all__:
        member = getattr(kbuild, name)
        if inspect.isfunction(member):
            description[name] = describe_type(msgspec.inspect.type_info(inspect.signature(member).return_annotation))
    for event in typing.get_args(Event):
        description[event.__name__] = describe_type(msgspec.inspect.type_info(event))
    return description


def describe_schema(schema, definitions):
    """Describe a JSON Schema like `describe_type`. The names of its definitions are private, so they are dropped."""
    if "$ref" in schema:
        return describe_schema(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if "anyOf" in schema:
        alternatives = {}
        for member in schema["anyOf"]:
            alternatives |= describe_schema(member, definitions)
        return alternatives
    facts = {"values": schema.get("enum", []), REQUIRED: schema.get("required", [])}
    for keyword in ("items", "additionalProperties"):
        if isinstance(schema.get(keyword), dict):
            facts[keyword] = describe_schema(schema[keyword], definitions)
    for key, value in schema.get("properties", {}).items():
        facts[f"key {key}"] = describe_schema(value, definitions)
        if "default" in value:
            facts[f"key {key}"]["default"] = json.dumps(value["default"])
    return {schema.get("type", "enum"): facts}


def describe_formats(source):
    description = {}
    for path in source.glob("manifests/*.schema.json"):
        schema = json.loads(path.read_text())
        # The reports are described from their types, which say more than their schemas do.
        description[path.name] = {} if "-report" in path.name else describe_schema(schema, schema["$defs"])
    return description


def text_of(folder, *patterns):
    return "\n".join(path.read_text() for pattern in patterns for path in sorted(folder.glob(pattern)))


def describe_variables(source):
    """List the variables that the manual names, for the environment or for CMake, and those that the code uses."""
    documented = set(re.findall(r"\bKBUILD_[A-Z0-9_]+", text_of(source, "README.md", "docs/*.md")))
    code = text_of(PACKAGE, "**/*.py")
    used = []
    for name in sorted(documented):
        # The code computes the ending of a name such as KBUILD_TORCH_INDEX_CU128.
        stem = re.sub(r"CU\d+$", "", name)
        if re.search(rf"[\"']{stem}[\"'{{]", code):
            used.append(name)
    return {"documented": sorted(documented), "used": used}


def describe_cmake():
    text = text_of(PACKAGE, "shipped/*.cmake")
    description = {"targets": re.findall(r"add_library\((kbuild::\w+) ALIAS", text)}
    for name, arguments, body in re.findall(r"(?ms)^function\((kbuild_\w+)(.*?)\)(.*?)^endfunction", text):
        keywords = re.search(r'cmake_parse_arguments\([^"]*"(.*?)"\s+"(.*?)"\s+"(.*?)"', body)
        description[name] = {"positional arguments": len(arguments.split())}
        for kind, names in zip(("flags", "one value", "many values"), keywords.groups(), strict=True):
            description[name][kind] = re.findall(r"\w+", names)
    return description


def describe_operators(source):
    """Read the schema that each `m.def` gives torch, after expanding the macros that stand for strings."""
    text = text_of(source, "csrc/bindings/*.cpp")
    for macro, string in re.findall(r'(?m)^#define (\w+) (".*")$', text):
        text = re.sub(rf"\b{macro}\b", string, text)
    calls = re.findall(r'm\.def\(((?:\s*"[^"]*")+)\s*\)', text)
    assert len(calls) == text.count("m.def("), "an operator's schema is not a plain string"
    description = {"namespaces": re.findall(r"STABLE_TORCH_LIBRARY(?:_FRAGMENT)?\((\w+),", text)}
    for call in calls:
        schema = "".join(re.findall(r'"([^"]*)"', call))
        name, arguments, results = re.fullmatch(r"([\w.]+)\((.*)\) -> (.*)", schema).groups()
        description[name] = {"results": results, REQUIRED: []}
        for position, argument in enumerate(arguments.split(", ")):
            description[name][f"argument {position}"] = argument
            if "=" not in argument and argument != "*":
                description[name][REQUIRED].append(argument)
    return description


def describe_module(path):
    """Describe the public functions of a module from its text, because importing it would need torch and a build."""
    description = {}
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
            description[node.name] = describe_signature(signature_of(node.args))
        elif isinstance(node, ast.ImportFrom) and node.level == 1 and path.name == "__init__.py":
            description |= describe_reexports(path.with_name(f"{node.module}.py"), node.names)
        elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in ("__all__", "OPERATORS"):
            description[ast.unparse(node.targets[0])] = re.findall(r"\w+", ast.unparse(node.value))
    return description


def describe_reexports(path, aliases):
    # The import guard has no file in the source, because the build generates it.
    functions = describe_module(path) if path.exists() else {}
    return {alias.name: functions[alias.name] for alias in aliases if alias.name in functions}


def signature_of(arguments):
    """Make a signature in which each default is the text of its expression."""
    arguments.defaults = [ast.Constant(ast.unparse(default)) for default in arguments.defaults]
    arguments.kw_defaults = [default and ast.Constant(ast.unparse(default)) for default in arguments.kw_defaults]
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    return inspect.signature(eval(f"lambda {ast.unparse(arguments)}: None"))


def describe_kernel_library(source):
    package = source / "csrc/python/kbuild_kernels"
    return {name: describe_module(package / name) for name in ("__init__.py", "reference.py")}


def describe_workflow(source):
    """Describe the GitHub workflow that other repositories call."""
    workflow = yaml.load((source / ".github/workflows/release.yml").read_text(), yaml.BaseLoader)
    description = {}
    for section, entries in workflow["on"]["workflow_call"].items():
        description[section] = {REQUIRED: []}
        for name, entry in entries.items():
            description[section][name] = {"type": entry.get("type"), "default": entry.get("default")}
            if entry.get("required") == "true":
                description[section][REQUIRED].append(name)
    return description


def describe(source):
    distribution = importlib.metadata.distribution("kbuild")
    (script,) = distribution.entry_points.select(group="console_scripts", name="kbuild")
    program = sys.modules[script.load().__module__].kbuild
    return {
        "commands": describe_command(program),
        "exit codes": BY_VERDICT,
        "api": describe_api(),
        "reports": describe_reports(),
        "formats": describe_formats(source),
        "variables": describe_variables(source),
        "findings": {code: "warning" if code in WARNING_CODES else "error" for code in CODES},
        "cmake": describe_cmake(),
        "operators": describe_operators(source),
        "kernel library": describe_kernel_library(source),
        "workflow": describe_workflow(source),
        "extras": distribution.metadata.get_all("Provides-Extra"),
    }


if __name__ == "__main__":
    json.dump({"package": str(PACKAGE), "parts": describe(Path(sys.argv[1]))}, sys.stdout)
