"""Publishes to index servers, where each variant needs a repository of its own."""

import contextlib
import functools
import re
from collections.abc import Iterable, Sequence

from packaging.utils import parse_wheel_filename
from packaging.version import Version

from kbuild.bundles.rule import Candidate, require_qualified
from kbuild.errors import FailedError, UsageError
from kbuild.model.events import Listener, Notice, Progress, ignore
from kbuild.model.forms import as_list
from kbuild.model.store import refuse_respelling
from kbuild.publishing.report import Published, PublishOptions
from kbuild.store.choose import checked_url
from kbuild.store.index_server import IndexServer
from kbuild.store.storage import attempts


def to_servers(candidates: Sequence[Candidate], options: PublishOptions, notify: Listener) -> list[Published]:
    require_qualified(candidates, {})
    uploads = _by_label(options.repository_url, "--repository-url")
    indexes = _by_label(options.index_url, "--index-url")
    used = {label for candidate in candidates for label in _labels(candidate).values()}
    for label in sorted({*uploads, *indexes} - used - {""}):
        notify(Notice(f"no wheel has the label {label}, so that URL is not used", warning=True))
    connect = functools.cache(IndexServer)
    plan = []
    for candidate in candidates:
        index_url = _url_for(candidate, indexes, "--index-url") if indexes else None
        plan.append((candidate, connect(_url_for(candidate, uploads, "--repository-url"), index_url, candidate.name)))
    reports = [_plan_upload(candidate, server, plan, notify) for candidate, server in plan]
    url_follows_versions = any(re.search(r"\{(cuda|torch|variant)\}", url) for url in uploads.values())
    for server, name in dict.fromkeys((server, candidate.name) for candidate, server in plan):
        if not server.has_answered:
            text = f"{server.index_url} does not answer yet, so it is checked after the upload"
            notify(Notice(f"{text}. That is usual for a first upload to CodeArtifact, Gitea or Forgejo"))
        if url_follows_versions and not server.files(name):
            text = f"{server.index_url} has no earlier {name}"
            notify(Notice(f"{text}: users of the URL for another CUDA or torch will not see this one", warning=True))
    for (candidate, server), report in zip(plan, reports, strict=True):
        if report.action == "published" and not options.dry_run:
            _upload(candidate, server, notify)
        if report.untested:
            notify(Notice(f"an index server cannot show that {report.file} is untested", warning=True))
        if report.failures:
            notify(Notice(f"an index server cannot show that {report.file} failed a suite", warning=True))
    return reports


def _by_label(given: str | Sequence[str], option: str) -> dict[str, str]:
    """Parse values of the form `LABEL=URL`. A plain URL is for all other wheels, and gets the empty label."""
    urls: dict[str, str] = {}
    for text in as_list(given):
        match = re.fullmatch(r"(?:([\w.-]+)=)?(https?://.*)", text, re.S)
        if match is None:
            fix = "give https://HOST/PATH, or sm90=https://HOST/PATH"
            raise UsageError("the URL cannot be used", where=option, fix=fix)
        urls.setdefault(match[1] or "", match[2])
    return urls


def _labels(candidate: Candidate) -> dict[str, str]:
    cell = candidate.bundle.manifest.cell
    return {**cell.labels, "cpu": cell.cpu, "variant": cell.variant.replace("/", "-")}


def _url_for(candidate: Candidate, urls: dict[str, str], option: str) -> str:
    labels = _labels(candidate)
    url = next((url for label, url in urls.items() if label in labels.values()), urls.get(""))
    if url is None:
        raise UsageError(f"no URL is for {candidate.entry.file}", where=option, fix=f"add {labels['sm']}=URL")
    url = re.sub(r"\{(\w+)\}", lambda match: labels.get(match[1], match[0]), url)
    fix = "use " + ", ".join("{" + name + "}" for name in labels)
    if "{torch}" in url:
        raise UsageError(f"the URL has {{torch}}, but {candidate.entry.file} does not use torch", where=option, fix=fix)
    if "{" in url.rpartition("@")[2]:
        raise UsageError("the URL has an unknown placeholder", where=option, fix=fix)
    return checked_url(url, option)


def _plan_upload(
    candidate: Candidate, server: IndexServer, plan: list[tuple[Candidate, IndexServer]], notify: Listener
) -> Published:
    entry = candidate.entry
    held = server.files(candidate.name)
    same_index = [other for other, target in plan if target.index_url == server.index_url]
    planned = [other.entry.file for other in same_index if other.name == candidate.name]
    _refuse_other_variants(candidate, [*held, *planned], server, notify)
    return Published(
        file=entry.file,
        sha256=entry.sha256,
        action="unchanged" if _holds(server, held, candidate, trust_listing=True) else "published",
        url=server.upload_url,
        index_url=server.index_url,
        untested=entry.untested,
        signed=False,
        failures=entry.shown_failures,
    )


def _refuse_other_variants(candidate: Candidate, files: Iterable[str], server: IndexServer, notify: Listener) -> None:
    ours = parse_wheel_filename(candidate.entry.file)[1]
    versions: dict[Version, str] = {}
    for file in files:
        refuse_respelling(candidate.entry.file, file, server.index_url)
        with contextlib.suppress(ValueError):
            versions[parse_wheel_filename(file)[1]] = file
    versions.pop(ours, None)
    if variants := [file for version, file in versions.items() if Version(version.public) == Version(ours.public)]:
        raise FailedError(
            f"{server.index_url} would hold two variants of {candidate.name} {ours.public}."
            " pip and uv cannot see the GPU, so they would give every machine the one whose label sorts last",
            fix="give each variant a repository: --repository-url 'https://HOST/kernels-{sm}/', or sm90=URL for each",
            output="\n".join([candidate.entry.file, *variants]),
        )
    for version, file in versions.items():
        sm = re.search(r"\.(sm\w.*)", version.local or "")
        if sm and sm[1] != _labels(candidate)["sm"]:
            notify(Notice(f"{server.index_url} also holds {file}, so an upgrade there changes the GPU", warning=True))
            break


def _holds(server: IndexServer, held: dict[str, str], candidate: Candidate, *, trust_listing: bool) -> bool:
    url = held.get(candidate.entry.file)
    sha256 = url and server.sha256(url, trust_listing=trust_listing)
    if sha256:
        candidate.entry.refuse_other_bytes(sha256, server.index_url)
    return bool(sha256)


def _upload(candidate: Candidate, server: IndexServer, notify: Listener) -> None:
    entry = candidate.entry
    notify(Progress(entry.file, "uploading"))
    refusal = server.upload(candidate.bundle.path, entry, candidate.metadata)
    for _ in attempts(1 if refusal else 8, 0.5, 15):  # Some servers list a file only a while after they took it.
        held = server.files(candidate.name)
        if _holds(server, held, candidate, trust_listing=False):
            # The upload API has no lock, so another publisher may have added a variant in the meantime.
            _refuse_other_variants(candidate, held, server, ignore)
            notify(Progress(entry.file, "stored", finished=True))
            return
    if not refusal and not server.has_answered:
        message = (
            f"{server.upload_url} took {entry.file}, but it cannot be checked, because {server.index_url} lacks it"
        )
        raise FailedError(message, fix="name the repository's index with --index-url, and run this again")
    message = f"{server.upload_url} did not take {entry.file}: {refusal or 'it is not in the index afterwards'}"
    raise FailedError(message, fix="check the URL, the server's size limit and its log")
