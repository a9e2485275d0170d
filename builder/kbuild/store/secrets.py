"""Keeping credentials out of messages. Servers quote requests back in their errors."""

import os
import re
from collections.abc import Iterable
from urllib.parse import quote

from kbuild.system.process import redact

_SECRET_NAME = re.compile(
    r"(AWS|AZURE|GOOGLE|TWINE|KBUILD|RAY)_.*(KEY|KEY_ID|SECRET|TOKEN|PASSWORD|CONNECTION_STRING)$"
)


def is_secret(variable: str) -> bool:
    return _SECRET_NAME.match(variable) is not None


def scrub(text: str, secrets: Iterable[str] = ()) -> str:
    known = [*secrets, *(value for name, value in os.environ.items() if is_secret(name))]
    for secret in sorted({form for each in known if len(each) > 2 for form in (each, quote(each, safe=""))}, key=len)[
        ::-1
    ]:
        text = text.replace(secret, "****")
    return re.sub(r"(?<=[\w/])\?[\w-]+=\S*", "?****", redact(text))
