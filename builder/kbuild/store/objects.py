"""A store in S3, Google Cloud Storage or Azure Blob Storage. Nothing else imports obstore."""

import configparser
import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import obstore
from obstore import exceptions

from kbuild.errors import CannotCheckError, FailedError, UsageError
from kbuild.store.backend import Backend, Stored, attempts, bounded
from kbuild.store.secrets import scrub

_PART = 8 << 20
_MOST_PARTS = 10_000
_TYPES = {"html": "text/html; charset=utf-8", "json": "application/json"}
_RETRIES: Any = {
    "max_retries": 6,
    "retry_timeout": timedelta(minutes=4),
    "backoff": {"init_backoff": timedelta(seconds=0.2), "max_backoff": timedelta(seconds=10), "base": 2},
}
_PROFILE_KEYS = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")


class Objects(Backend):
    def __init__(self, url: str) -> None:
        self.location, self.url = url.rstrip("/"), url.rstrip("/") + "/"
        config: Any = _aws_profile() if url.startswith("s3") else {}
        _check_settings(config, {"s": "AWS_", "g": "GOOGLE_", "a": "AZURE_"}[url[0]])
        self._secrets = [config[key] for key in _PROFILE_KEYS if key in config]
        endpoints = [*config.values(), *(value for name, value in os.environ.items() if "_ENDPOINT" in name)]
        options: Any = {
            "timeout": "120s",
            **({"allow_http": True} if any(e.startswith("http://") for e in endpoints) else {}),
        }
        with self._reported():
            self._store = obstore.store.from_url(
                self.location, config=config, client_options=options, retry_config=_RETRIES
            )

    @contextlib.contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, PermissionError) as error:
            # S3 quotes the signed request, token and all, after its own message.
            words = re.split(r"\n\nDebug source|</Message>", str(error))[0]
            denied = isinstance(
                error, PermissionError | exceptions.PermissionDeniedError | exceptions.UnauthenticatedError
            )
            fix = "check the credentials and their rights" if denied else "check the bucket, endpoint and region"
            raise FailedError(f"{self.location} cannot be used", fix=fix, output=scrub(words, self._secrets)) from None

    def stream(self, key: str) -> Iterator[bytes]:
        """By ranges, so that each is retried alone and no request outlasts its timeout."""
        with self._reported():
            size = obstore.head(self._store, key)["size"]
            for start in range(0, size, _PART):
                yield bytes(obstore.get_range(self._store, key, start=start, end=min(size, start + _PART)))

    def read(self, key: str) -> Stored | None:
        for last in attempts(4, 0.1, 1):
            with self._reported():
                try:
                    result = obstore.get(self._store, key)
                except FileNotFoundError:
                    break
                version = {name: value for name, value in result.meta.items() if name in ("e_tag", "version") and value}
                # Some servers cut a body short when the object is replaced meanwhile.
                with contextlib.suppress(*(() if last else (exceptions.GenericError,))):
                    return Stored(bounded(map(bytes, result.stream()), key), version)
        return None

    def swap(self, key: str, data: bytes, expected: Stored | None) -> bool:
        mode: Any = expected.version if expected else "create"
        with self._reported():
            try:
                self._put(key, data, mode=mode)
            except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
                return False
        return True

    def upload(self, key: str, chunks: Iterable[bytes], size: int) -> None:
        raised: list[Exception] = []

        def source() -> Iterator[bytes]:
            try:
                yield from chunks
            except Exception as error:  # obstore would wrap it in one of its own.
                raised.append(error)
                raise

        try:
            with self._reported():
                if size <= _PART:
                    self._put(key, b"".join(chunks))
                else:
                    self._put(key, source(), chunk_size=max(_PART, -(-size // _MOST_PARTS)), max_concurrency=4)
        except Exception as error:
            raise (raised[0] if raised else error) from None

    def _put(self, key: str, content: Any, **options: Any) -> None:
        attributes = {"Content-Type": _TYPES.get(key.rpartition(".")[2], "application/octet-stream")}
        try:
            obstore.put(self._store, key, content, attributes=attributes, **options)
        except FileNotFoundError:
            raise UsageError(f"the bucket of {self.location} does not exist", fix="create it first") from None

    def keys(self) -> Iterator[str]:
        with self._reported():
            yield from (each["path"] for batch in obstore.list(self._store) for each in batch)

    def prove(self) -> None:
        """Some S3 servers take a condition and ignore it."""
        key = f".probe-{os.urandom(8).hex()}"
        self.swap(key, b"1", None)
        try:
            first = self.read(key)
            sound = not self.swap(key, b"2", None) and self.swap(key, b"3", first) and not self.swap(key, b"4", first)
        finally:
            with contextlib.suppress(Exception):  # A publisher need not have the right to delete.
                obstore.delete(self._store, key)
        if not sound:
            raise CannotCheckError(
                f"{self.location} ignores conditional writes, so publishers could overwrite each other",
                fix="upgrade the server, or use one that honours If-Match and If-None-Match",
            )


def _check_settings(config: dict[str, str], prefix: str) -> None:
    """obstore panics on these."""
    for name, value in [*config.items(), *(pair for pair in os.environ.items() if pair[0].startswith(prefix))]:
        if re.search(r"(^|_)ENDPOINT(_URL\w*)?$", name.upper()) and not re.fullmatch(r"https?://[!-~]+", value):
            raise UsageError(f"{name} is not a URL", fix="give it as https://HOST[:PORT], or unset it")
        if re.search("(KEY_ID|TOKEN|REGION)$", name.upper()) and not re.fullmatch(r"[!-~]*", value):
            raise UsageError(f"{name} holds a space, a line break or such", fix="set it to the value alone")


def _aws_profile() -> dict[str, str]:
    """obstore reads AWS's variables, and not its files."""
    name = os.environ.get("AWS_PROFILE")
    found: dict[str, str] = {}
    section = name or "default"
    for variable, file, title in (
        ("AWS_CONFIG_FILE", "config", section if section == "default" else f"profile {section}"),
        ("AWS_SHARED_CREDENTIALS_FILE", "credentials", section),
    ):
        parser, path = (
            configparser.ConfigParser(interpolation=None, strict=False),
            os.environ.get(variable, f"~/.aws/{file}"),
        )
        try:
            parser.read(Path(path).expanduser(), encoding="utf-8-sig")
        except (configparser.Error, ValueError):  # Its message would quote the line.
            raise UsageError(f"{path} is not a valid AWS profile file", fix="mend it") from None
        found |= dict(parser[title]) if title in parser else {}
    ambient = "AWS_ACCESS_KEY_ID" in os.environ
    if name and not ambient and _PROFILE_KEYS[0] not in found:
        fix = 'for SSO or a role, run: eval "$(aws configure export-credentials --format env)"'
        raise UsageError(f"the AWS profile {name} holds no access key", fix=fix)
    given = {
        **({} if ambient else {key: found.get(key) for key in _PROFILE_KEYS}),
        "region": None if os.environ.keys() & {"AWS_REGION", "AWS_DEFAULT_REGION"} else found.get("region"),
        "endpoint": None if any(each.startswith("AWS_ENDPOINT") for each in os.environ) else found.get("endpoint_url"),
    }
    return {key: value for key, value in given.items() if value}
