"""What the tests of several folders share."""

import base64
import contextlib
import functools
import hashlib
import http.server
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
import zipfile
from pathlib import Path

import pytest

from kbuild.model.cells import Selection
from kbuild.planning.load import load_project
from kbuild.planning.matrix import plan_cells
from kbuild.recipe.sources import scan_sources
from kbuild.runners.base import RootFs
from kbuild.runners.choose import RunnerChoice
from kbuild.system import cache
from kbuild.workspace.job import Job

ROOT = Path(__file__).parents[1]
PROJECTS = ROOT / "tests" / "projects"
KBUILD = [sys.executable, "-m", "kbuild"]
TAG = "py3-none-manylinux_2_28_x86_64"
# Downloads, and what CMake learns about the compilers, are shared with the developer's own cache.
# Everything that is made from a project is a test's own.
SHARED = ("toolchains", "torch", "environments", "downloads", "probes", "locks")
USERS_CACHE = cache.cache_root()


def new_cache(folder):
    folder.mkdir(parents=True)
    for kind in SHARED:
        (USERS_CACHE / kind).mkdir(parents=True, exist_ok=True)
        (folder / kind).symlink_to(USERS_CACHE / kind)
    return folder


def rootfs_of(toolchain):
    return RootFs(toolchain.id, lambda: toolchain)


def jobs_of(folder, sm="90"):
    """A project's jobs, with no lock, for tests of what is decided before anything is compiled."""
    project = load_project(folder)
    cells = plan_cells(project.recipe, Selection(sm=[sm]))
    return [
        Job(project=project, sources=scan_sources(project), cell=cell, runner=RunnerChoice("auto")) for cell in cells
    ]


def unavailable(what):
    """CI has everything but a GPU, so there a missing tool is a failure."""
    (pytest.fail if os.environ.get("KBUILD_TEST_EVERYTHING") else pytest.skip)(f"needs {what}")


class Result(subprocess.CompletedProcess):
    @property
    def text(self):
        return self.stdout + self.stderr

    @property
    def json(self):
        return json.loads(self.stdout)


def kbuild(*args, cwd=None, env=None, code=0, program=KBUILD, **options):
    """Run the command line as a user would."""
    done = subprocess.run(
        [*program, *map(str, args)],
        cwd=cwd,
        env={**os.environ, **{name: str(value) for name, value in (env or {}).items()}},
        capture_output=True,
        text=True,
        timeout=1200,
        **options,
    )
    result = Result(done.args, done.returncode, done.stdout, done.stderr)
    assert code is None or result.returncode == code, result.text
    assert "a bug in kbuild" not in result.text or "--debug" in args, result.text
    return result


def build(project, *args, sm=90, **options):
    """The report of the one cell that is built."""
    (cell,) = kbuild("build", "--sm", sm, "--json", *args, cwd=project, **options).json["cells"]
    return cell


def manifest_of(cell):
    return json.loads(Path(cell["manifest"]).read_text())


def compiled(cell):
    return sorted(file["source"] for file in cell["files"] if not file["cached"])


def append(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(text + "\n")


def replace(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def git(folder, *args):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", *identity, *map(str, args)], cwd=folder, text=True).strip()


def commit_all(folder):
    git(folder, "init", "-q")
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "state")
    return git(folder, "rev-parse", "HEAD")


def sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def make_wheel(folder, files=None, *, name="acme", version="1.0", tag=TAG, requires=(), metadata=""):
    """A valid wheel, written by zipfile and so independent of kbuild's writer."""
    info = f"{name}-{version}.dist-info"
    lines = "".join(f"Requires-Dist: {line}\n" for line in requires)
    contents = {
        f"{name}/__init__.py": b"",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{lines}{metadata}".encode(),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n".encode(),
        **(files or {}),
    }

    def row(member, data):
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
        return f'"{member}",sha256={digest},{len(data)}\n'

    record = "".join(row(*item) for item in contents.items()) + f"{info}/RECORD,,\n"
    return write_zip(Path(folder, f"{name}-{version}-{tag}.whl"), {**contents, f"{info}/RECORD": record.encode()})


def write_zip(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for member, data in contents.items():
            archive.writestr(member, data)
    return path


def read_zip(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def wait_for(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"never saw {what}"
        time.sleep(0.02)
    return value


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def processes_with(word):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if word.encode() in path.read_bytes():
                found.append(int(path.parent.name))
    return found


@contextlib.contextmanager
def serving(folder, tls=None, ranges=None):
    """A loopback web server. Yields its URL and the list of paths that it was asked for.

    If `ranges` is a list, the server also serves parts of files, and adds the size of each part to the list.
    """
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            del self.headers["If-Modified-Since"]  # It counts whole seconds, and tests change files faster.
            wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            if ranges is None or wanted is None:
                return super().do_GET()
            whole = Path(self.translate_path(self.path)).read_bytes()
            part = whole[int(wanted[1]) : int(wanted[2]) + 1]
            ranges.append(len(part))
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {wanted[1]}-{int(wanted[1]) + len(part) - 1}/{len(whole)}")
            self.send_header("Content-Length", str(len(part)))
            self.end_headers()
            return self.wfile.write(part)

        def translate_path(self, path):
            # As a proxy it is sent whole URLs.
            return super().translate_path("/" + path.split("/", 3)[3] if path.startswith("http:") else path)

        def log_request(self, *_):
            asked.append(self.path)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        try:
            yield f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()
