"""The store's one page for people."""

import itertools
import shlex
from collections.abc import Iterator, Sequence
from html import escape
from urllib.parse import quote

from packaging.version import Version

from kbuild.formats.html import isolated, page
from kbuild.model.forms import format_size
from kbuild.model.manifest import MANIFEST_SUFFIX
from kbuild.model.store import DEFAULT_CHANNEL, Catalog, Entry, Root
from kbuild.model.versions import numbers

_FAMILY_NAMES = {"80": "Ampere, Ada", "90": "Hopper", "100": "Blackwell"}
_MARKS = {"yanked": "bad", "untested": "doubtful"}
_OPEN_RELEASES = 3
_STYLE = """
nav a { margin-right: 1rem; white-space: nowrap; }
details.release { border-top: 1px solid var(--line); padding: .6rem 0; }
table { table-layout: fixed; min-width: 44rem; } thead th:first-child { width: 11rem; }
pre { user-select: all; } td > div + div { margin-top: 1rem; }
"""


def render(root: Root, catalogs: Sequence[Catalog]) -> bytes:
    shown = sorted((each for each in catalogs if each.listed), key=lambda c: (c.channel != DEFAULT_CHANNEL, c.channel))
    links = (f'<a href="#{c.channel}.{c.name}">{c.name} ({c.channel})</a>' for c in shown)
    nav = f"<nav>{' '.join(links)}</nav>" if len(shown) > 1 else ""
    return page("Kernel wheels", _STYLE, [nav, *(line for catalog in shown for line in _project(root, catalog))])


def _project(root: Root, catalog: Catalog) -> Iterator[str]:
    yield f'<h2 id="{catalog.channel}.{catalog.name}">{catalog.name} <small>{catalog.channel}</small></h2>'
    newest_first = sorted(catalog.listed, key=lambda entry: Version(entry.version), reverse=True)
    for at, (version, group) in enumerate(itertools.groupby(newest_first, lambda entry: entry.version)):
        entries = list(group)
        states = {"yanked": any(e.yanked is not None for e in entries), "untested": any(e.untested for e in entries)}
        marks = "".join(f' <span class="{_MARKS[state]}">{state}</span>' for state, holds in states.items() if holds)
        date = f'<span class="dim">{escape(min(entry.published_at for entry in entries)[:10])}</span>'
        yield f'<details class="release"{" open" if at < _OPEN_RELEASES else ""}>'
        yield f"<summary><b>{escape(version)}</b> {date}{marks}</summary>"
        command = ["kbuild", "install", f"{catalog.name}=={version}", "--store", root.public_url or root.location]
        channel = [] if catalog.channel == DEFAULT_CHANNEL else ["--channel", catalog.channel]
        if any(entry.yanked is None for entry in entries):  # An exact pin would get a yanked one.
            yield f"<pre>{escape(shlex.join(command + channel))}</pre>"
        yield from _table(catalog, entries)
        yield "</details>"


def _table(catalog: Catalog, entries: list[Entry]) -> Iterator[str]:
    groups = sorted(
        {entry.families for entry in entries}, key=lambda names: (len(names), [*map(numbers, names)], names)
    )
    yield '<div class="scroll"><table><thead><tr><th scope="col">Built for</th>'
    for group in groups:
        names = ", ".join(_FAMILY_NAMES[name] for name in group if name in _FAMILY_NAMES)
        yield f'<th scope="col">{escape(" ".join(f"sm{name}" for name in group))} <small>{names}</small></th>'
    yield "</tr></thead><tbody>"
    for row in sorted({entry.variant.rpartition("/")[0] for entry in entries}, reverse=True):
        yield f'<tr><th scope="row">{escape(row).replace("/", "<br><small>")}</small></th>'
        for group in groups:
            wheels = [each for each in entries if each.families == group and each.variant.startswith(f"{row}/")]
            yield f"<td>{''.join(_wheel(catalog, each) for each in wheels)}</td>"
        yield "</tr>"
    yield "</tbody></table></div>"


def _wheel(catalog: Catalog, entry: Entry) -> str:
    tag, href = "-".join(entry.file.removesuffix(".whl").split("-")[-3:]), quote(catalog.key_of(entry))
    signed = ", signed" if entry.signed else ""
    parts = [
        f'<a href="{href}" title="{escape(entry.file)}">{escape(tag)}</a>',
        *([f'<span class="bad">yanked</span>: {isolated(entry.yanked)}'] if entry.yanked is not None else []),
        *(
            f'sm_{arch} <span class="good">passed</span> on {isolated(gpu)}'
            if gpu
            else f'sm_{arch} <span class="doubtful">untested</span>: {isolated(entry.untested_reason)}'
            for arch, gpu in entry.tested.items()
        ),
        f'<span class="dim">{format_size(entry.size)}{signed}, <a href="{href}{MANIFEST_SUFFIX}">manifest</a>,'
        f' <a href="{quote(catalog.index_of(entry.variant))}index.html">index for pip</a></span>',
        f'<code class="dim">sha256:{entry.sha256}</code>',
    ]
    return f"<div>{''.join(f'<p>{part}</p>' for part in parts)}</div>"
