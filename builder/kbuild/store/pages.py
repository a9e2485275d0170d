"""The pages that are made from catalogs: an index of each variant for pip, and one overview for people.

An index follows PEP 503, with yanks (PEP 592) and metadata files (PEP 658 and 714). The standard has upload times
only in JSON, which a plain web server cannot offer at the same URL, but uv also reads them from `data-upload-time`.

`kbuild store check` compares pages byte for byte, so after any change to their text every existing store needs
`--rebuild`.
"""

import itertools
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from urllib.parse import quote

from packaging.version import Version

from kbuild.formats.html import isolated, page
from kbuild.model.arch import arch_name
from kbuild.model.forms import format_size
from kbuild.model.manifest import MANIFEST_SUFFIX
from kbuild.model.store import DEFAULT_CHANNEL, METADATA_SUFFIX, Catalog, Entry, Root
from kbuild.model.versions import numbers

_FAMILY_NAMES = {"80": "Ampere, Ada", "90": "Hopper", "100": "Blackwell"}
_OPEN_RELEASES = 3
_STYLE = """
nav a { margin-right: 1rem; white-space: nowrap; }
details.release { border-top: 1px solid var(--line); padding: .6rem 0; }
table { table-layout: fixed; min-width: 44rem; } thead th:first-child { width: 11rem; }
pre { user-select: all; } td > div + div { margin-top: 1rem; }
"""


def project_index(catalog: Catalog, variant: str) -> bytes:
    up = "../" * catalog.page_of(variant).count("/")
    entries = (entry for entry in catalog.listed if entry.variant == variant)
    return _index(catalog.name, (_link(up + quote(catalog.key_of(entry)), entry) for entry in entries))


def without_upload_times(index: bytes) -> bytes:
    """Return a project's index as kbuild 0.1.0 wrote it."""
    return re.sub(rb' data-upload-time="[^"]*"', b"", index)


def variant_index(catalogs: Iterable[Catalog], variant: str) -> bytes:
    names = [catalog.name for catalog in catalogs if variant in (entry.variant for entry in catalog.listed)]
    return _index(variant, (f'<a href="{name}/">{name}</a>' for name in names))


def _link(path: str, entry: Entry) -> str:
    metadata = f"sha256={entry.files[entry.file + METADATA_SUFFIX]}"
    attributes = {
        "href": f"{path}#sha256={entry.sha256}",
        "data-requires-python": entry.needs.python or None,
        "data-core-metadata": metadata,
        "data-dist-info-metadata": metadata,
        "data-upload-time": entry.published_at.replace("+00:00", "Z"),
        "data-yanked": entry.yanked,
    }
    text = " ".join(f'{name}="{escape(value)}"' for name, value in attributes.items() if value is not None)
    return f"<a {text}>{escape(entry.file)}</a>"


def _index(title: str, links: Iterable[str]) -> bytes:
    head = f'<meta charset="utf-8"><meta name="pypi:repository-version" content="1.0"><title>{escape(title)}</title>'
    body = "".join(f"{link}<br>\n" for link in links)
    text = f"<!DOCTYPE html>\n<html><head>{head}</head><body>\n{body}</body></html>\n"
    return text.encode("ascii", "xmlcharrefreplace")  # Installers have to guess the encoding of a file on disk.


def overview(root: Root, catalogs: Sequence[Catalog]) -> bytes:
    shown = [catalog for catalog in catalogs if catalog.listed]
    shown.sort(key=lambda catalog: (catalog.channel != DEFAULT_CHANNEL, catalog.channel))
    links = (f'<a href="#{catalog.channel}.{catalog.name}">{catalog.name} ({catalog.channel})</a>' for catalog in shown)
    body = [f"<nav>{' '.join(links)}</nav>" if len(shown) > 1 else ""]
    for catalog in shown:
        body.append(f'<h2 id="{catalog.channel}.{catalog.name}">{catalog.name} <small>{catalog.channel}</small></h2>')
        newest_first = sorted(catalog.listed, key=lambda entry: Version(entry.version), reverse=True)
        for position, (_, entries) in enumerate(itertools.groupby(newest_first, lambda entry: entry.version)):
            body.append(f'<details class="release"{" open" if position < _OPEN_RELEASES else ""}>')
            body += [*_release(root, catalog, list(entries)), "</details>"]
    return page("Kernel wheels", _STYLE, body)


def _release(root: Root, catalog: Catalog, entries: list[Entry]) -> Iterator[str]:
    version = entries[0].version
    marks = f'<span class="dim">{escape(min(entry.published_at for entry in entries)[:10])}</span>'
    if any(entry.yanked is not None for entry in entries):
        marks += ' <span class="bad">yanked</span>'
    if any(entry.standing_failures for entry in entries):
        marks += ' <span class="bad">failed a test</span>'
    elif any(entry.shown_failures for entry in entries):
        marks += ' <span class="doubtful">failure waived</span>'
    if any(entry.untested for entry in entries):
        marks += ' <span class="doubtful">untested</span>'
    yield f"<summary><b>{escape(version)}</b> {marks}</summary>"
    command = ["kbuild", "install", f"{catalog.name}=={version}", "--store", root.public_url or root.location]
    if catalog.channel != DEFAULT_CHANNEL:
        command += ["--channel", catalog.channel]
    if any(entry.yanked is None for entry in entries):  # The command's exact pin would install even a yanked wheel.
        yield f"<pre>{escape(shlex.join(command))}</pre>"
    yield from _table(catalog, entries)


def _table(catalog: Catalog, entries: list[Entry]) -> Iterator[str]:
    columns = sorted({entry.families for entry in entries}, key=lambda sms: (len(sms), [*map(numbers, sms)], sms))
    yield '<div class="scroll"><table><thead><tr><th scope="col">Built for</th>'
    for families in columns:
        names = ", ".join(_FAMILY_NAMES[name] for name in families if name in _FAMILY_NAMES)
        title = " ".join(f"sm{name}" for name in families) or "any GPU"
        yield f'<th scope="col">{escape(title)} <small>{names}</small></th>'
    yield "</tr></thead><tbody>"
    for row in sorted({entry.variant.rpartition("/")[0] for entry in entries}, reverse=True):
        yield f'<tr><th scope="row">{escape(row).replace("/", "<br><small>")}</small></th>'
        for families in columns:
            wheels = [entry for entry in entries if entry.families == families and entry.variant.startswith(f"{row}/")]
            yield f"<td>{''.join(_wheel(catalog, entry) for entry in wheels)}</td>"
        yield "</tr>"
    yield "</tbody></table></div>"


def _wheel(catalog: Catalog, entry: Entry) -> str:
    tag = "-".join(entry.file.removesuffix(".whl").split("-")[-3:])
    href = quote(catalog.key_of(entry))
    parts = [f'<a href="{href}" title="{escape(entry.file)}">{escape(tag)}</a>']
    if entry.yanked is not None:
        parts.append(f'<span class="bad">yanked</span>: {isolated(entry.yanked)}')
    for failure in entry.shown_failures:
        parts.append(f'<span class="{"bad" if failure.stands else "doubtful"}">It {isolated(failure.summary)}</span>')
    for arch, gpu in entry.tested.items():
        if gpu:
            parts.append(f'{arch_name(arch)} <span class="good">passed</span> on {isolated(gpu)}')
        else:
            parts.append(f'{arch_name(arch)} <span class="doubtful">untested</span>: {isolated(entry.untested_reason)}')
    size = format_size(entry.size) + (", signed" if entry.signed else "")
    index = f'<a href="{quote(catalog.index_of(entry.variant))}index.html">index for pip</a>'
    parts.append(f'<span class="dim">{size}, <a href="{href}{MANIFEST_SUFFIX}">manifest</a>, {index}</span>')
    parts.append(f'<code class="dim">sha256:{entry.sha256}</code>')
    return f"<div>{''.join(f'<p>{part}</p>' for part in parts)}</div>"
