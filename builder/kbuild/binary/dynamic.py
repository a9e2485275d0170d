"""What an ELF file asks of the dynamic loader, read from the tables that the loader itself uses."""

import sys
from array import array
from collections.abc import Iterable, Iterator

from msgspec import Struct

from kbuild.binary.elf import PT_DYNAMIC, SHT_DYNSYM, Elf, Section
from kbuild.binary.stream import Malformed, PastLimit
from kbuild.model.binaries import Symbol
from kbuild.model.symbols import NOTABLE_EXPORT

MOST_SYMBOLS = 1_000_000
MOST_IMPORTS = 100_000
MOST_ENTRIES = 4096  # Of the dynamic table, and of version needs.
_LONGEST_NAME = 64 << 10
_MOST_NAME_BYTES = 16 << 20

_NEEDED, _HASH, _STRTAB, _SYMTAB, _STRSZ, _SONAME, _RPATH, _RUNPATH = 1, 4, 5, 6, 10, 14, 15, 29
_GNU_HASH, _VERSYM, _VERNEED = 0x6FFFFEF5, 0x6FFFFFF0, 0x6FFFFFFE
_LOCAL, _WEAK = 0, 2


class Dynamic(Struct, frozen=True, kw_only=True):
    soname: str = ""
    needed: tuple[str, ...] = ()
    search_paths: tuple[str, ...] = ()
    version_needs: dict[str, tuple[str, ...]] = {}
    imports: tuple[Symbol, ...] = ()
    exports: frozenset[str] = frozenset()


def read_dynamic(elf: Elf, sections: list[Section]) -> Dynamic:
    entries = _entries(elf)
    if not entries:  # Linked statically.
        return Dynamic()
    tags = dict(entries)
    if _STRTAB not in tags:
        raise Malformed("the dynamic table names no string table")
    undefined, defined = _symbols(elf, tags, sections)
    version_of = _version_indexes(elf, tags, undefined)
    needs = list(_version_needs(elf, tags))

    named = {value for tag, value in entries if tag in (_NEEDED, _SONAME, _RPATH, _RUNPATH)}
    named.update(name for _, name, _ in undefined)
    named.update(name for library, version, _ in needs for name in (library, version))
    text, exports = _strings(elf, tags, named, defined)

    versions = {index: text[version] for _, version, index in needs}
    by_library: dict[str, list[str]] = {}
    for library, version, _ in needs:
        by_library.setdefault(text[library], []).append(text[version])
    return Dynamic(
        soname=text[tags[_SONAME]] if _SONAME in tags else "",
        needed=tuple(text[value] for tag, value in entries if tag == _NEEDED),
        search_paths=tuple(path for tag in (_RPATH, _RUNPATH) if tag in tags for path in text[tags[tag]].split(":")),
        version_needs={library: tuple(names) for library, names in by_library.items()},
        imports=tuple(
            Symbol(text[name], versions.get(version_of.get(index, 0), ""), weak) for index, name, weak in undefined
        ),
        exports=exports,
    )


def _entries(elf: Elf) -> list[tuple[int, int]]:
    segment, layout = elf.segment(PT_DYNAMIC), elf.layout("qQ", "iI")
    if segment is None:
        return []
    count = min(segment.size // layout.size, MOST_ENTRIES)
    entries: list[tuple[int, int]] = []
    for tag, value in layout.iter_unpack(elf.stream.read(segment.offset, count * layout.size)):
        if tag == 0:
            return entries
        entries.append((tag, value))
    if count == MOST_ENTRIES:
        raise PastLimit(f"its dynamic table has over {MOST_ENTRIES} entries")
    return entries


def _symbol_count(elf: Elf, tags: dict[int, int], sections: list[Section], entry_size: int) -> int:
    """The dynamic table does not give it. The section table does, and failing that a hash table."""
    table = elf.offset_of(tags[_SYMTAB])
    for section in sections:
        if section.type == SHT_DYNSYM and section.offset == table:
            return section.size // entry_size
    if _HASH in tags:
        return elf.unpack(elf.offset_of(tags[_HASH]), "II")[1]
    if _GNU_HASH not in tags:
        raise Malformed("the symbol table has no hash table")
    start = elf.offset_of(tags[_GNU_HASH])
    buckets, first_hashed, bloom_words, _ = elf.unpack(start, "IIII")
    if buckets > MOST_SYMBOLS:
        return buckets
    buckets_at = start + 16 + bloom_words * (8 if elf.wide else 4)
    last = max(elf.unpack(buckets_at, f"{buckets}I"), default=0)
    if last < first_hashed:
        return first_hashed
    # The lowest bit marks the end of a chain.
    while last <= MOST_SYMBOLS and not elf.unpack(buckets_at + 4 * (buckets + last - first_hashed), "I")[0] & 1:
        last += 1
    return last + 1


def _symbols(
    elf: Elf, tags: dict[int, int], sections: list[Section]
) -> tuple[list[tuple[int, int, bool]], "array[int]"]:
    """Undefined symbols as (index, name offset, weak), and the name offsets of the defined ones."""
    undefined: list[tuple[int, int, bool]] = []
    defined = array("I")
    if _SYMTAB not in tags:
        return undefined, defined
    layout = elf.layout("IBxH16x", "I8xBxH")
    count, start = _symbol_count(elf, tags, sections, layout.size), elf.offset_of(tags[_SYMTAB])
    if count > MOST_SYMBOLS:
        raise PastLimit(f"it has over {MOST_SYMBOLS} dynamic symbols")
    block = 16384
    for first in range(0, count, block):
        data = elf.stream.read(start + first * layout.size, min(block, count - first) * layout.size)
        for index, (name, info, section) in enumerate(layout.iter_unpack(data), first):
            if name and info >> 4 != _LOCAL:
                if section:
                    defined.append(name)
                else:
                    undefined.append((index, name, info >> 4 == _WEAK))
        if len(undefined) > MOST_IMPORTS:
            raise PastLimit(f"it imports over {MOST_IMPORTS} symbols")
    return undefined, defined


def _version_indexes(elf: Elf, tags: dict[int, int], undefined: list[tuple[int, int, bool]]) -> dict[int, int]:
    if _VERSYM not in tags or not undefined:
        return {}
    layout = elf.layout("H")
    table = elf.stream.read(elf.offset_of(tags[_VERSYM]), 2 * (undefined[-1][0] + 1))
    return {index: layout.unpack_from(table, 2 * index)[0] & 0x7FFF for index, _, _ in undefined}


def _version_needs(elf: Elf, tags: dict[int, int]) -> Iterator[tuple[int, int, int]]:
    """(library name offset, version name offset, version index)"""
    if _VERNEED not in tags:
        return
    offset, seen = elf.offset_of(tags[_VERNEED]), 0
    while True:
        _, _, library, step, following = elf.unpack(offset, "HHIII")
        entry = offset
        while step:
            entry += step
            _, _, index, name, step = elf.unpack(entry, "IHHII")
            seen += 1
            yield library, name, index & 0x7FFF
            if seen > MOST_ENTRIES:
                break
        seen += entry == offset
        if seen > MOST_ENTRIES:
            raise PastLimit(f"it needs over {MOST_ENTRIES} symbol versions")
        if not following:
            return
        offset += following


def _strings(
    elf: Elf, tags: dict[int, int], named: set[int], defined: Iterable[int]
) -> tuple[dict[int, str], frozenset[str]]:
    """The strings at `named`, and the notable ones among `defined`, in one sweep of the table."""
    stream, table = elf.stream, elf.offset_of(tags[_STRTAB])
    end = min(table + tags.get(_STRSZ, stream.size), stream.size)
    text: dict[int, str] = {}
    notable: set[int] = set()
    exported, room = sorted(defined), _MOST_NAME_BYTES
    window_at, window = 0, b""
    for name, is_export in _merged(sorted(named), exported):
        at = table + name
        if at >= end:
            raise Malformed("a name lies outside the string table")
        if at + _LONGEST_NAME > window_at + len(window) < end:
            window_at, window = at, stream.read(at, min(4 * _LONGEST_NAME, end - at))
        if is_export:
            if not NOTABLE_EXPORT.match(window, at - window_at):
                continue
            notable.add(name)
        stop = window.find(b"\0", at - window_at)
        if stop < 0 and window_at + len(window) == end:
            raise Malformed("a name runs past the end of the string table")
        room -= stop - (at - window_at)
        if stop < 0 or room < 0:
            raise PastLimit(f"its symbol names take over {_MOST_NAME_BYTES >> 20} MiB, or one is too long")
        # Most libraries of a wheel import the same names.
        text[name] = sys.intern(window[at - window_at : stop].decode(errors="replace"))
    return text, frozenset(text[name] for name in notable)


def _merged(named: list[int], exported: list[int]) -> Iterator[tuple[int, bool]]:
    position = 0
    for export in exported:
        while position < len(named) and named[position] <= export:
            yield named[position], False
            position += 1
        yield export, True
    yield from ((name, False) for name in named[position:])
