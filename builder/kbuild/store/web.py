"""HTTP with the usual credentials, and a store that is read through it."""

import os
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn
from urllib.parse import quote, unquote, urlsplit

import requests

from kbuild.errors import FailedError
from kbuild.store.backend import Backend, Stored, attempts
from kbuild.store.secrets import scrub
from kbuild.system.files import CHUNK
from kbuild.version import __version__

_TRANSIENT = {408, 429, 500, 502, 503, 504}
_TIMEOUT = (15, 300)


def bare(url: str) -> str:
    """Without credentials, and ending in a slash."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}/"


class Client:
    """Credentials are the URL's, else `login`, else KBUILD_STORE_TOKEN, else .netrc's. They go to its host alone."""

    def __init__(self, url: str, login: tuple[str, str] | None = None) -> None:
        parts, token = urlsplit(url), os.environ.get("KBUILD_STORE_TOKEN", "").strip()
        self._login = (unquote(parts.username), unquote(parts.password or "")) if parts.username else login
        self._home, self._token = urlsplit(bare(url))[:2], token
        self._session = requests.Session()
        self._session.headers.update({"User-Agent": f"kbuild/{__version__}", "Accept-Encoding": "identity"})
        self._session.verify = os.environ.get("SSL_CERT_FILE") or True

    def _authorise(self, request: Any) -> Any:
        if self._login:
            return requests.auth.HTTPBasicAuth(*(part.encode() for part in self._login))(request)
        request.headers["Authorization"] = f"Bearer {self._token}"
        return request

    def send(self, method: str, url: str, **options: Any) -> requests.Response:
        """What may pass is tried again."""
        auth = self._authorise if (self._login or self._token) and urlsplit(url)[:2] == self._home else None
        for last in attempts(6, 0.25, 8):
            try:
                response = self._session.request(method, url, auth=auth, stream=True, timeout=_TIMEOUT, **options)
            except (requests.RequestException, ValueError) as error:
                passing = isinstance(error, requests.ConnectionError | requests.Timeout)
                if last or not passing or isinstance(error, requests.exceptions.SSLError):
                    self.fail(url, "cannot be reached", "check the URL, the proxy and SSL_CERT_FILE", str(error))
                continue
            if last or response.status_code not in _TRANSIENT:
                break
            response.close()
        return response

    def refuse(self, response: requests.Response) -> NoReturn:
        denied = response.status_code in (401, 403)
        fix = (
            "give credentials in ~/.netrc, the URL or KBUILD_STORE_TOKEN" if denied else "check the URL and the server"
        )
        self.fail(response.url, f"answers {response.status_code} {response.reason}", fix)

    def fail(self, url: str, what: str, fix: str, output: str = "") -> NoReturn:
        secrets = [self._token, *(self._login[1:] if self._login and self._login[1] else self._login or ())]
        raise FailedError(scrub(f"{url} {what}", secrets), fix=fix, output=scrub(output, secrets)) from None

    def download(self, url: str) -> Iterator[bytes]:
        """A broken transfer goes on where it was. Raises FileNotFoundError."""
        done = 0
        for last in attempts(6, 0.25, 8):
            headers = {"Cache-Control": "no-cache", **({"Range": f"bytes={done}-"} if done else {})}
            with self.send("GET", url, headers=headers) as response:
                if response.status_code in (404, 410):
                    raise FileNotFoundError(url)
                if not response.ok:
                    self.refuse(response)
                at = done if response.status_code == 206 else 0
                try:
                    for chunk in response.iter_content(CHUNK):
                        at += len(chunk)
                        if at > done:
                            yield chunk[done - at :] if at - done < len(chunk) else chunk
                            done = at
                    return
                except requests.RequestException as error:
                    if last:
                        self.fail(url, "keeps breaking off", "check the network", str(error))


class Web(Backend):
    writable = False

    def __init__(self, url: str) -> None:
        self._client, self.url = Client(url), bare(url)
        self.location = self.url.removesuffix("/")

    def stream(self, key: str) -> Iterator[bytes]:
        return self._client.download(self.url + quote(key))

    def swap(self, key: str, data: bytes, expected: Stored | None) -> NoReturn:
        self.read_only()

    def upload(self, key: str, chunks: Iterable[bytes], size: int) -> NoReturn:
        self.read_only()

    def keys(self) -> Iterator[str]:
        return iter(())
