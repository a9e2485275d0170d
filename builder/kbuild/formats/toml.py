"""Typed TOML for files that people write: forgiving in spelling, strict in keys, exact in its errors."""

import codecs
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from kbuild.errors import CannotCheckError, UsageError, suggestion
from kbuild.model.arch import plain_spelling

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MOST_BYTES = 8 << 20

T = TypeVar("T")
Key = tuple[str | int, ...]


class _Decimal(str):
    """A number with a point, as it was written."""


class TomlFile:
    def __init__(self, path: Path, what: str) -> None:
        self.path = path
        self._text = read_text(path, what)
        try:
            # As floats, Python 3.10 and torch 2.10 would turn into 3.1 and 2.1.
            self.data: dict[str, Any] = tomllib.loads(self._text, parse_float=_Decimal)
        except (ValueError, RecursionError) as error:
            raise UsageError(
                f"the {what} is not valid TOML: {error}",
                where=path,
                fix='mend that line. Text, and versions with two dots, need straight quotes: "2.11.0"',
            ) from None

    def decode(self, kind: type[T], newest: int, table: Key = ()) -> T:
        """The file, or one table of it, as `kind`. `newest` is the last format version known."""
        data: Any = self.data
        for name in table:
            data = data[name]
        version = data.get("schema_version") if isinstance(data, dict) else None
        if isinstance(version, int) and version > newest:
            raise CannotCheckError(
                f"format version {version} is newer than this kbuild reads ({newest})",
                where=self.path,
                fix="upgrade kbuild",
            )
        return _Decoder(self, inspect.type_info(kind), table).decode(data, kind)

    def error(self, key: Key, message: str, fix: str) -> UsageError:
        return UsageError(message, where=f"{self.path}{self._line_of(key)}: {spell(key)}", fix=fix)

    def _line_of(self, key: Key) -> str:
        """The parser keeps no positions, so the key's parts are looked for in order."""
        position = 0
        for part, index in zip(key, (*key[1:], 0), strict=False):
            if isinstance(part, str):
                pattern = re.compile(rf"""^[^#\n]*?(?<![\w-]){re.escape(part)}["']?\s*[=.\]]""", re.M)
                found = list(pattern.finditer(self._text, self._text.rfind("\n", 0, position) + 1))
                if not found:
                    break
                repeats = isinstance(index, int) and index < len(found) and "[[" in found[0][0]
                position = found[index if repeats and isinstance(index, int) else 0].end()
        return f":{self._text.count(chr(10), 0, position) + 1}" if position else ""


def spell(key: Key) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).lstrip(".")


def read_text(path: Path, what: str) -> str:
    """UTF-8 with or without a BOM, or the UTF-16 that Windows shells write."""
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read the {what}: {error.strerror}", where=path, fix="check the path") from None
    if len(data) > MOST_BYTES:
        raise UsageError(f"the {what} is over {MOST_BYTES >> 20} MiB", where=path, fix="check the path")
    try:
        text = data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"the {what} is not UTF-8", where=f"{path}:{line}", fix="save it as UTF-8") from None
    return re.sub(r"\r\n?", "\n", text)


class _Decoder:
    """Walks the data beside its type, so that an error knows its key and the keys that would be right."""

    def __init__(self, file: TomlFile, root: inspect.Type, table: Key) -> None:
        self._file, self._root, self._table = file, root, table

    def decode(self, data: object, kind: type[T]) -> T:
        try:
            return msgspec.convert(self._tidy(data, self._root, self._table, {}), kind)
        except msgspec.ValidationError as error:
            raise UsageError(str(error), where=self._file.path, fix="correct that value") from None

    def _tidy(self, value: Any, kind: inspect.Type, key: Key, hints: dict[str, Any]) -> Any:
        match kind:
            case inspect.Metadata():
                return self._tidy(value, kind.type, key, {**hints, **(kind.extra or {})})
            case inspect.UnionType():  # Only `X | None` is used, and TOML has no null.
                return self._tidy(value, kind.types[0], key, hints)
            case inspect.StructType() if isinstance(value, dict):
                return self._struct(value, kind, key)
            case inspect.DictType() if isinstance(value, dict):
                return self._table_of(value, kind, key)
            case inspect.StructType() | inspect.DictType():
                raise self._bad(key, value, f"a table, [{spell(key)}]")
            case inspect.VarTupleType():
                items = value if isinstance(value, list) else [value]
                if len(items) < (kind.min_length or 0):
                    raise self._bad(key, value, "at least one value")
                return [self._tidy(item, kind.item_type, (*key, at), {}) for at, item in enumerate(items)]
            case inspect.LiteralType():
                if (word := str(value).strip().lower()) not in kind.values:
                    fix = suggestion(word, map(str, kind.values))
                    raise self._file.error(key, f"'{value}' is not allowed for {spell(key)}", fix)
                return word
            case inspect.StrType():
                return self._text(value, kind, key, hints)
            case inspect.IntType():
                return self._integer(value, kind, key)
            case inspect.BoolType() if not isinstance(value, bool):
                raise self._bad(key, value, "true or false, with no quotes")
            case inspect.AnyType():
                return self._plain(value, key)
        return value

    def _plain(self, value: Any, key: Key) -> Any:
        """What JSON can hold."""
        if isinstance(value, list):
            return [self._plain(item, (*key, at)) for at, item in enumerate(value)]
        number = float(value) if isinstance(value, _Decimal) else value
        if not isinstance(number, str | int | float) or (isinstance(number, float) and not math.isfinite(number)):
            raise self._bad(key, value, "text, a finite number, true, false, or a list of those")
        return number

    def _struct(self, table: dict[str, Any], kind: inspect.StructType, key: Key) -> dict[str, Any]:
        fields = {field.encode_name: field for field in kind.fields}
        for name in table.keys() - fields.keys():
            fix = suggestion(name, fields)
            homes = [home for home, known in _all_keys(self._root, self._table) if known == name.lower()]
            if homes and not fix.endswith(f"'{name.lower()}'?"):
                fix = f"'{name.lower()}' belongs " + (f"under [{spell(homes[0])}]" if homes[0] else "at the top")
            raise self._file.error((*key, name), f"unknown key '{name}'", fix)
        for name, field in fields.items():
            if field.required and name not in table:
                raise self._file.error((*key, name), f"the key '{name}' is missing", f"add {name} = ...")
        return {name: self._tidy(item, fields[name].type, (*key, name), {}) for name, item in table.items()}

    def _table_of(self, table: dict[str, Any], kind: inspect.DictType, key: Key) -> dict[str, Any]:
        tidied: dict[str, Any] = {}
        for name, item in table.items():
            plain = self._tidy(name, kind.key_type, (*key, name), {})
            if plain in tidied:
                raise self._file.error((*key, name), f"'{plain}' is given twice", "keep one of them")
            tidied[plain] = self._tidy(item, kind.value_type, (*key, name), {})
        return tidied

    def _text(self, value: object, kind: inspect.StrType, key: Key, hints: dict[str, Any]) -> str:
        expected = hints.get("expected", "text in quotes")
        if not isinstance(value, str | int) or isinstance(value, bool) or "\0" in str(value):
            raise self._bad(key, value, expected)
        text = plain_spelling(str(value)) if hints.get("sm") else str(value)
        if kind.pattern and not re.search(kind.pattern, text := text.strip()):
            raise self._bad(key, value, expected)
        return text

    def _integer(self, value: Any, kind: inspect.IntType, key: Key) -> int:
        number = int(value) if isinstance(value, str) and re.fullmatch(r"[0-9]{1,18}", value) else value
        least, most = kind.ge or 0, kind.le or sys.maxsize
        if type(number) is not int or not least <= number <= most:
            raise self._bad(key, value, f"a whole number from {least}" + (f" to {most}" if kind.le else ""))
        return number

    def _bad(self, key: Key, value: object, expected: str) -> UsageError:
        return self._file.error(key, f"bad value for {spell(key)}: {repr(value)[:80]}", f"give {expected}")


def _all_keys(kind: inspect.Type, key: Key) -> Iterator[tuple[Key, str]]:
    """Each field name with the table that it belongs in, outer tables first."""
    if isinstance(kind, inspect.Metadata):
        yield from _all_keys(kind.type, key)
    elif isinstance(kind, inspect.DictType):
        yield from _all_keys(kind.value_type, (*key, "NAME"))
    elif isinstance(kind, inspect.StructType):
        yield from ((key, field.encode_name) for field in kind.fields)
        for field in kind.fields:
            yield from _all_keys(field.type, (*key, field.encode_name))
