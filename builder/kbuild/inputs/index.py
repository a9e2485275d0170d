"""Runs uv against the user's own package indexes. kbuild names no index itself."""

import ast
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec

from kbuild.errors import CannotCheckError, FailedError
from kbuild.model.versions import cuda_label
from kbuild.system import cache
from kbuild.system.process import Command, Finished, run

INDEX_FIX = "check the network, and pip's index, proxy and certificate settings (`pip config list`)"

# The variables through which uv takes each of pip's settings.
_UV_VARIABLES = {
    "cert": ("SSL_CERT_FILE",),
    "client-cert": ("SSL_CLIENT_CERT",),
    "proxy": ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"),
    "trusted-host": ("UV_INSECURE_HOST",),
}


def torch_index_variable(cuda: str) -> str:
    return f"KBUILD_TORCH_INDEX_{cuda_label(cuda).upper()}"


def uv_command(*args: str | Path) -> list[str | Path]:
    try:
        from uv import find_uv_bin

        program: str | None = find_uv_bin()
    except (ImportError, FileNotFoundError):
        program = shutil.which("uv")
    if program is None:
        raise CannotCheckError("uv is not installed", fix="pip install uv")
    return [program, "--no-python-downloads", "--color=never", *args]


def uv_offline(*args: str | Path) -> Finished:
    """Run uv on local files, without the user's uv settings, which could only get in the way."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
    return run(Command(uv_command("--offline", "--no-config", "--no-cache", *args), env))


def wheel_for_uv(wheel: Path) -> list[str]:
    """uv takes a `#` in a wheel's path for a URL's fragment and a `[` for extras, so it is sent to the folder."""
    return [f"--directory={wheel.absolute().parent}", f"./{wheel.name}"]


def install_wheel(wheel: Path, python: str) -> None:
    """Install one wheel. Its dependencies are left out, because they could replace the environment's torch."""
    result = uv_offline("pip", "install", f"--python={python}", "--no-deps", "--reinstall", *wheel_for_uv(wheel))
    if not result.ok:
        message = f"{wheel.name} cannot be installed for {python}"
        raise FailedError(message, fix="see uv's message", output=result.tail())


def uv_online(
    args: Sequence[str | Path],
    cuda: str,
    stdin: str = "",
    *,
    cache_dir: Path | None = None,
    sdists: Mapping[str, Sequence[str]] | None = None,
) -> Finished:
    """Run uv once, with pip's settings, which uv does not read by itself.

    They are passed in variables and in a private file, so that `ps` shows no password. `sdists` names the packages
    that may be taken as source distributions, with their requirements. uv would otherwise run their code to find those.
    """
    pip = _pip_settings()
    env = dict(os.environ)
    for key, names in _UV_VARIABLES.items():
        if key in pip:
            env |= dict.fromkeys(names, pip[key])
    if "--require-hashes" in args:
        # The hashes say which file is wanted, so any index that has it may supply it.
        env["UV_INDEX_STRATEGY"] = "unsafe-first-match"
    with cache.using("downloads", "uv") as downloads, tempfile.TemporaryDirectory(prefix="kbuild-") as folder:
        config: dict[str, object] = {}
        options = [f"--cache-dir={cache_dir or downloads}", *_index_options(pip, cuda, env, config)]
        if sdists:
            config["dependency-metadata"] = [{"name": name, "requires-dist": lines} for name, lines in sdists.items()]
            options += [f"--no-binary={name}" for name in sdists]
            env.pop("UV_NO_CONFIG", None)
            env.pop("UV_CONFIG_FILE", None)
        if config:
            Path(folder, "uv.toml").write_bytes(msgspec.toml.encode(config))
            options.append(f"--project={folder}")
        return run(Command(uv_command(*args, *options), env), feed=lambda pipe: pipe.write(stdin.encode()))


def http_settings(url: str, cuda: str) -> dict[str, Any]:
    """Return the keywords with which `requests` reaches a file of the index as uv would."""
    pip = _pip_settings()
    host = urlsplit(url).netloc.rpartition("@")[2]
    settings: dict[str, Any] = {"verify": pip.get("cert") or os.environ.get("SSL_CERT_FILE") or True}
    if {host, urlsplit(url).hostname} & set(pip.get("trusted-host", "").split()):
        settings["verify"] = False
    if "client-cert" in pip:
        settings["cert"] = pip["client-cert"]
    if "proxy" in pip:
        settings["proxies"] = dict.fromkeys(("http", "https"), pip["proxy"])
    # uv leaves the login out of the URLs that it reports. Only the host that it was given for gets it.
    variables = (torch_index_variable(cuda), "UV_INDEX", "UV_DEFAULT_INDEX", "UV_INDEX_URL")
    lists = [*map(os.environ.get, variables), *map(pip.get, ("index-url", "extra-index-url", "find-links"))]
    for index in map(urlsplit, " ".join(filter(None, lists)).split()):
        if index.username and (index.scheme, index.netloc.rpartition("@")[2]) == (urlsplit(url).scheme, host):
            settings.setdefault("auth", (unquote(index.username), unquote(index.password or "")))
    return settings


def _index_options(pip: dict[str, str], cuda: str, env: dict[str, str], config: dict[str, object]) -> list[str]:
    """Add the indexes to `env` and `config`, and return any other options. The first index that has a name answers.

    The order is torch's index, uv's own extra indexes, the main index, pip's extra indexes and its find-links.
    """
    links = pip.get("find-links", "").split()
    if pip.get("no-index", "").lower() in ("1", "true", "yes", "on"):
        env["UV_FIND_LINKS"] = ",".join(links)
        return ["--no-index"]
    first = [*env.get(torch_index_variable(cuda), "").split(), *env.get("UV_INDEX", "").split()]
    main = env.pop("UV_DEFAULT_INDEX", "") or env.pop("UV_INDEX_URL", "") or pip.get("index-url")
    later: list[dict[str, object]] = [{"url": url} for url in pip.get("extra-index-url", "").split()]
    later += [{"url": os.path.abspath(url) if "://" not in url else url, "format": "flat"} for url in links]  # noqa: PTH100
    if later:
        # uv asks its default index last. The main index must come before the extra ones, which often hold only a
        # CPU build of torch or only some of a version's files, so the last extra one becomes the default.
        first.append(main or _pips_default_index())
        later[-1]["default"] = True
        config["index"] = later
    elif main:
        env["UV_DEFAULT_INDEX"] = main
    if first:
        env["UV_INDEX"] = " ".join(first)
    return []


def _pips_default_index() -> str:
    from pip._internal.models.index import PyPI

    return PyPI.simple_url


def _pip_settings() -> dict[str, str]:
    """pip's settings by name. A later section overrides an earlier one."""
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}, "download": {}, ":env:": {}}
    for line in run(Command([sys.executable, "-m", "pip", "config", "list"])).stdout.splitlines():
        name, _, value = line.partition("=")
        section, _, key = name.partition(".")
        if section in sections and value[:1] in ("'", '"'):
            sections[section][key] = ast.literal_eval(value).replace("\n", " ").strip()
    return {key: value for settings in sections.values() for key, value in settings.items() if value}
