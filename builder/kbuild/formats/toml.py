"""Reads the TOML files that people write, such as recipes and fleet files.

tomli parses the text and msgspec validates each value. This module adds the looser spellings that kbuild accepts, and
errors that name the line, the key and a fix. It walks the tables itself, because msgspec's errors leave out dict keys.
"""

import bisect
import contextlib
import functools
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import msgspec
import tomli
from msgspec import Meta, Struct, structs

from kbuild.errors import CannotCheckError, UsageError, suggestion
from kbuild.model.arch import plain_spelling

MAX_BYTES = 8 << 20

T = TypeVar("T")
Key = tuple[str | int, ...]


class _Decimal(str):
    """A number with a point, kept as it was written. As floats, Python 3.10 and torch 2.10 would become 3.1 and 2.1."""


class TomlFile:
    def __init__(self, path: Path, what: str) -> None:
        self.path = path
        self._text = read_text(path, what)
        try:
            self.data: dict[str, Any] = tomli.loads(self._text, parse_float=_Decimal)
        except (ValueError, RecursionError) as error:
            fix = 'fix that line. Text, and versions with two dots, need straight quotes: "2.11.0"'
            raise UsageError(f"the {what} is not valid TOML: {error}", where=path, fix=fix) from None

    def decode(self, kind: type[T], newest: int, table: Key = ()) -> T:
        """Convert the file, or one table of it, to `kind`. `newest` is the latest format version that kbuild knows."""
        data: Any = self.data
        for name in table:
            data = data[name]
        version = data.get("schema_version") if isinstance(data, dict) else None
        if isinstance(version, int) and version > newest:
            message = f"format version {version} is newer than this kbuild reads ({newest})"
            raise CannotCheckError(message, where=self.path, fix="upgrade kbuild")
        try:
            return msgspec.convert(_Normaliser(self, kind, table).value(data, kind, table), kind)
        except msgspec.ValidationError as error:
            raise UsageError(str(error), where=self.path, fix="correct that value") from None

    def error(self, key: Key, message: str, fix: str) -> UsageError:
        return UsageError(message, where=f"{self.path}{_line_suffix(self._text, key)}: {_spell(key)}", fix=fix)


def lookup(value: Any, *keys: str) -> Any:
    """Return the value at these keys of nested tables that nobody has validated, or None if there is none."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def read_text(path: Path, what: str) -> str:
    """Read UTF-8 with or without a BOM, or the UTF-16 that Windows shells write."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise UsageError(f"the {what} is over {MAX_BYTES >> 20} MiB", where=path, fix="check the path")
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise UsageError(f"cannot read the {what}: {error.strerror}", where=path, fix="check the path") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"the {what} is not UTF-8", where=f"{path}:{line}", fix="save it as UTF-8") from None


def _spell(key: Key) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).lstrip(".")


def _line_suffix(text: str, key: Key) -> str:
    """Return ":LINE" for the key, or for its table if the key is missing."""
    lines = text.split("\n")

    def defined_parts(count: int) -> int:
        data: Any = {}
        for end in range(count, len(lines) + 1):  # The last statement may go on for more lines.
            with contextlib.suppress(tomli.TOMLDecodeError):
                data = tomli.loads("\n".join(lines[:end]))
                break
        for depth, part in enumerate(key):
            try:
                data = data[part]
            except (LookupError, TypeError):
                return depth
        return len(key)

    # tomli keeps no positions, so search for the shortest start of the file that defines the key.
    line = bisect.bisect_left(range(len(lines) + 1), defined_parts(len(lines)), key=defined_parts)
    return f":{line}" if line else ""


class _Normaliser:
    """Walks the data beside its type annotation, and brings each value to its plain spelling."""

    def __init__(self, file: TomlFile, root: Any, table: Key) -> None:
        self._file = file
        self._root = root
        self._table = table

    def value(self, value: Any, annotation: Any, key: Key) -> Any:
        kind, constraints = _unwrap(annotation)
        if get_origin(kind) is tuple:
            items = value if isinstance(value, list) else [value]
            if not items and any(meta.min_length for meta in constraints):
                raise self._bad(key, value, "at least one value")
            return [self.value(item, get_args(kind)[0], (*key, index)) for index, item in enumerate(items)]
        if get_origin(kind) is dict or _fields(kind):
            if not isinstance(value, dict):
                raise self._bad(key, value, f"a table, [{_spell(key)}]")
            return self._struct(value, kind, key) if _fields(kind) else self._dict(value, kind, key)
        if get_origin(kind) is Literal:
            if (word := str(value).strip().lower()) not in get_args(kind):
                fix = suggestion(word, map(str, get_args(kind)))
                raise self._file.error(key, f"'{value}' is not allowed for {_spell(key)}", fix)
            return word
        if kind is Any:
            return self._json_value(value, key)
        try:
            # Only a number may be written as text.
            return msgspec.convert(_plain(value, kind, constraints), annotation, strict=kind not in (int, float))
        except (msgspec.ValidationError, ValueError):
            raise self._bad(key, value, _expected(kind, constraints)) from None

    def _struct(self, table: dict[str, Any], kind: Any, key: Key) -> dict[str, Any]:
        fields = _fields(kind)
        for name in table:
            if name not in fields:
                raise self._file.error((*key, name), f"unknown key '{name}'", self._fix_for_unknown(name, kind))
        for name, field in fields.items():
            if field.required and name not in table:
                raise self._file.error((*key, name), f"the key '{name}' is missing", f"add {name} = ...")
        return {name: self.value(item, fields[name].type, (*key, name)) for name, item in table.items()}

    def _dict(self, table: dict[str, Any], kind: Any, key: Key) -> dict[str, Any]:
        name_type, value_type = get_args(kind)
        result: dict[str, Any] = {}
        for name, item in table.items():
            plain_name = self.value(name, name_type, (*key, name))
            if plain_name in result:
                raise self._file.error((*key, name), f"'{plain_name}' is given twice", "keep one of them")
            result[plain_name] = self.value(item, value_type, (*key, name))
        return result

    def _json_value(self, value: Any, key: Key) -> Any:
        if isinstance(value, list):
            return [self._json_value(item, (*key, index)) for index, item in enumerate(value)]
        if isinstance(value, _Decimal) and math.isfinite(float(value)):
            return float(value)
        if isinstance(value, _Decimal) or not isinstance(value, str | int):
            raise self._bad(key, value, "text, a finite number, true, false, or a list of those")
        return value

    def _fix_for_unknown(self, name: str, kind: Any) -> str:
        name = name.lower()
        table = next(_tables_with(name, self._root, self._table), None)
        if table is None or name in _fields(kind):
            return suggestion(name, _fields(kind))
        return f"'{name}' belongs under [{_spell(table)}]" if table else f"'{name}' belongs at the top"

    def _bad(self, key: Key, value: object, expected: str) -> UsageError:
        return self._file.error(key, f"bad value for {_spell(key)}: {repr(value)[:80]}", f"give {expected}")


def _unwrap(annotation: Any) -> tuple[Any, list[Meta]]:
    """Split an annotation into its type and its constraints. `X | None` counts as X, because TOML has no null."""
    constraints: list[Meta] = []
    while get_origin(annotation) in (Annotated, Union, UnionType):
        annotation, *rest = get_args(annotation)
        constraints += [meta for meta in rest if isinstance(meta, Meta)]
    return annotation, constraints


@functools.cache
def _fields(kind: Any) -> dict[str, structs.FieldInfo]:
    if get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, Struct):
        return {field.encode_name: field for field in structs.fields(kind)}
    return {}


def _plain(value: Any, kind: Any, constraints: list[Meta]) -> Any:
    """Accept a number for text, and any spelling of an SM."""
    if kind is float and isinstance(value, str):
        return value.removesuffix("%").strip()
    if kind is not str or isinstance(value, bool) or not isinstance(value, str | int):
        return value
    text = str(value)
    if "\0" in text:
        raise ValueError("the text holds a NUL")
    if any(meta.extra and meta.extra.get("sm") for meta in constraints):
        return plain_spelling(text)
    return text.strip() if any(meta.pattern for meta in constraints) else text


def _expected(kind: Any, constraints: list[Meta]) -> str:
    for meta in constraints:
        if meta.extra:
            return str(meta.extra["expected"])
        if meta.ge is not None:
            return f"a whole number from {meta.ge}" + (f" to {meta.le}" if meta.le else "")
    return {bool: "true or false, with no quotes", int: "a whole number"}.get(kind, "text in quotes")


def _tables_with(name: str, annotation: Any, key: Key) -> Iterator[Key]:
    """Yield each table that may hold a key of this name, outer tables first."""
    kind, _ = _unwrap(annotation)
    if get_origin(kind) is dict:
        yield from _tables_with(name, get_args(kind)[1], (*key, "NAME"))
    if name in _fields(kind):
        yield key
    for field_name, field in _fields(kind).items():
        yield from _tables_with(name, field.type, (*key, field_name))
