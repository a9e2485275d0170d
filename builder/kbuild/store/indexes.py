"""A variant's static index: PEP 503, with yanks (PEP 592) and metadata files (PEP 658 and 714)."""

from collections.abc import Iterable
from html import escape
from urllib.parse import quote

from kbuild.model.store import METADATA_SUFFIX, Catalog, Entry


def project_page(catalog: Catalog, variant: str) -> bytes:
    up = "../" * f"{catalog.index_of(variant)}{catalog.name}/".count("/")
    return _page(
        catalog.name, (_link(up + quote(catalog.key_of(e)), e) for e in catalog.listed if e.variant == variant)
    )


def root_page(catalogs: Iterable[Catalog], variant: str) -> bytes:
    names = [catalog.name for catalog in catalogs if any(entry.variant == variant for entry in catalog.listed)]
    return _page(variant, (f'<a href="{name}/">{name}</a>' for name in names))


def _link(path: str, entry: Entry) -> str:
    metadata = f"sha256={entry.files[entry.file + METADATA_SUFFIX]}"
    attributes = {
        "href": f"{path}#sha256={entry.sha256}",
        "data-requires-python": entry.needs.python or None,
        "data-core-metadata": metadata,
        "data-dist-info-metadata": metadata,
        "data-yanked": entry.yanked,
    }
    spelt = " ".join(f'{name}="{escape(value)}"' for name, value in attributes.items() if value is not None)
    return f"<a {spelt}>{escape(entry.file)}</a>"


def _page(title: str, links: Iterable[str]) -> bytes:
    head = f'<meta charset="utf-8"><meta name="pypi:repository-version" content="1.0"><title>{escape(title)}</title>'
    body = "".join(f"{link}<br>\n" for link in links)
    # Installers guess the encoding of a file on disk.
    return f"<!DOCTYPE html>\n<html><head>{head}</head><body>\n{body}</body></html>\n".encode(
        "ascii", "xmlcharrefreplace"
    )
