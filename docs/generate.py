"""Writes the JSON Schemas and the reference tables from the types and the command line: `make generated`."""

import json
import re
from collections.abc import Iterator
from inspect import Parameter, signature
from pathlib import Path
from typing import Any

import click
import msgspec
from msgspec import inspect

import kbuild as api
from kbuild.cli import kbuild
from kbuild.commands.compile import CompileReport
from kbuild.commands.diff import DiffReport
from kbuild.commands.export import ExportReport
from kbuild.commands.inspect import InspectReport
from kbuild.commands.install import InstallReport
from kbuild.commands.plan import Plan
from kbuild.commands.select import SelectReport
from kbuild.commands.store import RemovalReport, StoreReport
from kbuild.commands.verify import VerifyReport
from kbuild.commands.why import WhyReport
from kbuild.compiling.report import BuildReport
from kbuild.developing.state import DevelopReport
from kbuild.model.benchmark import BenchmarkResult
from kbuild.model.fleet import Fleet, Machine
from kbuild.model.lock import Lock
from kbuild.model.manifest import Manifest
from kbuild.model.receipt import Receipt
from kbuild.model.recipe import Recipe
from kbuild.model.stamp import Stamp
from kbuild.model.store import Catalog, Root
from kbuild.publishing.report import PublishReport
from kbuild.releasing.report import ReleaseReport
from kbuild.store.check import CheckReport
from kbuild.testing.run import TestReport
from kbuild.testing.several import TestsReport

ROOT = Path(__file__).parents[1]
SCHEMAS = {
    "recipe": Recipe,
    "lock": Lock,
    "fleet": Fleet,
    "manifest": Manifest,
    "stamp": Stamp,
    "receipt": Receipt,
    "benchmark": BenchmarkResult,
    "store": Root,
    "catalog": Catalog,
    "build-report": BuildReport,
    "compile-report": CompileReport,
    "develop-report": DevelopReport,
    "diff-report": DiffReport,
    "export-report": ExportReport,
    "inspect-report": InspectReport,
    "plan-report": Plan,
    "publish-report": PublishReport,
    "release-report": ReleaseReport,
    "select-report": SelectReport,
    "install-report": InstallReport,
    "store-report": StoreReport,
    "store-check-report": CheckReport,
    "store-removal-report": RemovalReport,
    "test-report": TestReport,
    "tests-report": TestsReport,
    "verify-report": VerifyReport,
    "why-report": WhyReport,
}


def key_rows(struct: Any, prefix: str = "") -> Iterator[str]:
    for field in struct.fields:
        kind, name = field.type, prefix + field.name
        if isinstance(kind, inspect.Metadata) and (text := (kind.extra_json_schema or {}).get("description")):
            plain = field.default and field.default is not msgspec.NODEFAULT
            shown = "required" if field.required else f"`{json.dumps(field.default)}`" if plain else ""
            values = (
                f" One of {', '.join(f'`{each}`' for each in kind.type.values)}."
                if isinstance(kind.type, inspect.LiteralType)
                else ""
            )
            yield f"| `{name}` | {shown} | {text}{values} |"
        elif isinstance(kind, inspect.DictType):
            yield from key_rows(kind.value_type, f"{name}.NAME.")
        elif isinstance(kind, inspect.VarTupleType):
            yield from key_rows(kind.item_type, f"{name}[].")
        else:
            yield from key_rows(kind, f"{name}.")


def key_table(kind: type) -> str:
    return "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *key_rows(inspect.type_info(kind))])


def command_sections(group: click.Group, parent: click.Context) -> Iterator[str]:
    for name, command in group.commands.items():
        context = click.Context(command, parent, name)
        usage = " ".join(piece for piece in command.collect_usage_pieces(context) if piece != "[OPTIONS]")
        rows = []
        for option in command.params:
            if isinstance(option, click.Option) and option.name not in ("debug", "as_json"):
                variables = [option.envvar] if isinstance(option.envvar, str) else option.envvar or []
                flag = " ".join(filter(None, [option.opts[0], option.metavar]))
                rows.append(f"| `{flag}` | {', '.join(f'`{each}`' for each in variables)} | {option.help} |")
        table = ["", "| Option | Variable | Meaning |", "|---|---|---|", *rows] if rows else []
        yield "\n".join([f"### `{f'{context.command_path} {usage}'.strip()}`", "", command.help or "", *table])
        if isinstance(command, click.Group):
            yield from command_sections(command, context)


def function_table() -> str:
    rows = []
    for name, function in ((name, getattr(api, name)) for name in api.__all__ if name[0].islower()):
        found = signature(function)
        first, others = (
            [each.name for each in found.parameters.values() if each.kind is kind]
            for kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        )
        keywords = ", ".join(f"`{each}`" for each in others if each != "notify")
        rows.append(f"| `{name}({', '.join(first)})` | {keywords} | `{found.return_annotation.__name__}` |")
    return "\n".join(["| Function | Keywords | Returns |", "|---|---|---|", *rows])


def generated() -> dict[Path, str]:
    files = {
        ROOT / f"manifests/{name}.schema.json": json.dumps(
            {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(kind)}, indent=1
        )
        + "\n"
        for name, kind in SCHEMAS.items()
    }
    parts = {
        "recipe.md": key_table(Recipe),
        "api.md": function_table(),
        "verify.md": key_table(Machine),
        "commands.md": "\n\n".join(command_sections(kbuild, click.Context(kbuild, info_name="kbuild"))),
    }
    for name, part in parts.items():
        before, _, after = re.split(
            r"(?s)(?<=<!-- generated -->\n)(.*)(?=<!-- end -->)", (ROOT / "docs" / name).read_text()
        )
        files[ROOT / "docs" / name] = f"{before}{part}\n{after}"
    # Other repositories call this copy by its name, and `kbuild init --ci` writes the package's.
    files[ROOT / ".github/workflows/release.yml"] = (ROOT / "builder/kbuild/templates/ci/github-jobs.yml").read_text()
    return files


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
