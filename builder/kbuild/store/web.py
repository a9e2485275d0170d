"""HTTP with the usual credentials, and a store that is read through it."""

import base64
import os
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn
from urllib.parse import quote, unquote, urljoin, urlsplit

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
    """Credentials are the URL's, else `login`, else `token`, else .netrc's. They go to its host alone."""

    def __init__(self, url: str, *, login: tuple[str, str] | None = None, token: str = "", login_fix: str) -> None:
        parts, self._login_fix = urlsplit(url), login_fix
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
        fix = self._login_fix if response.status_code in (401, 403) else "check the URL and the server"
        self.fail(response.url, f"answers {response.status_code}", fix)

    def scrubbed(self, text: str) -> str:
        name, password = self._login or ("", "")
        basic = base64.b64encode(f"{name}:{password}".encode()).decode() if self._login else ""
        return scrub(text, [self._token, password or name, basic])

    def fail(self, url: str, what: str, fix: str, output: str = "") -> NoReturn:
        raise FailedError(self.scrubbed(f"{url} {what}"), fix=fix, output=self.scrubbed(output)) from None

    def download(self, url: str, *, page: bool = False) -> Iterator[bytes]:
        """A broken transfer goes on where it was. Raises FileNotFoundError.

        An index server redirects to a public index for a `page` that it lacks, so that counts as not found.
        """
        done = 0
        for last in attempts(6, 0.25, 8):
            headers = {"Cache-Control": "no-cache", **({"Range": f"bytes={done}-"} if done else {})}
            headers |= {"Accept": "text/html"} if page else {}
            with self.send("GET", url, headers=headers, allow_redirects=not page) as response:
                target = urljoin(url, response.headers.get("Location", ""))
                if response.is_redirect and urlsplit(target)[:2] == self._home and not last:
                    url = target
                    continue
                if response.status_code in (404, 410) or response.is_redirect:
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
        token, fix = (
            os.environ.get("KBUILD_STORE_TOKEN", "").strip(),
            "give a login in the URL or ~/.netrc, or KBUILD_STORE_TOKEN",
        )
        self._client, self.url = Client(url, token=token, login_fix=fix), bare(url)
        self.location = self.url.removesuffix("/")

    def stream(self, key: str) -> Iterator[bytes]:
        return self._client.download(self.url + quote(key))

    def swap(self, key: str, data: bytes, expected: Stored | None) -> NoReturn:
        self.read_only()

    def upload(self, key: str, chunks: Iterable[bytes], size: int) -> NoReturn:
        self.read_only()

    def keys(self) -> Iterator[str]:
        return iter(())
