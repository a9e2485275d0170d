"""podman and Docker, on an image imported from the lock's root file system or on the recipe's own."""

import csv
import io
import json
import os
import resource
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from kbuild.model.events import Listener, Progress
from kbuild.model.sandbox import BASELINE, PREFIX, Mount, Sandbox, Toolchain
from kbuild.runners.base import LOCKED_PATH, Runner
from kbuild.runners.rootfs import write_rootfs
from kbuild.system import cache
from kbuild.system.files import locked
from kbuild.system.process import Command, Finished, run

IMAGE_NAME = "localhost/kbuild-toolchain"
_FIXES = {
    "podman": "install podman with runc, and see that `podman info` works for this user",
    "docker": "install Docker, start its daemon, and see that `docker info` works for this user",
}


class Engine(Runner):
    def __init__(self, name: str, toolchain: Toolchain, image: str | None) -> None:
        self.name, self.fix = name, _FIXES[name]
        self._toolchain, self._own_image = toolchain, image
        self.image = image or f"{IMAGE_NAME}:{toolchain.id}"
        self._program = [name]
        self._rootless = False
        self._image_env: dict[str, str] = {}

    def start(self, notify: Listener) -> str | None:
        if shutil.which(self.name) is None:
            return f"{self.name} is not installed"
        rootless = "{{.Host.Security.Rootless}}" if self.name == "podman" else "{{.SecurityOptions}}"
        info = self._call("info", "--format", rootless, timeout=60)
        # Some Docker clients exit with 0 when no daemon answers.
        if not info.ok or "Cannot connect" in info.stderr:
            return info.tail(2) or f"`{self.name} info` did not finish"
        self._rootless = "rootless" in info.stdout or info.stdout.strip() == "true"
        problem = self._fetch_image(notify) or super().start(notify)
        # crun refuses hosts with hybrid cgroups, and runc takes them.
        if problem and self.name == "podman" and "cgroup" in problem and shutil.which("runc"):
            self._program = [self.name, "--runtime=runc"]
            return super().start(notify)
        return problem

    def command(self, sandbox: Sandbox, argv: Sequence[str], *, interactive: bool = False) -> Command:
        container = f"kbuild-{os.urandom(8).hex()}"
        # A rootless engine maps the container's root to the caller.
        user = "0:0" if self._rootless else f"{os.getuid()}:{os.getgid()}"
        options = [
            *("--rm", "--interactive", "--pull=never", f"--name={container}", "--label=kbuild", "--log-driver=none"),
            *("--network=none", "--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges"),
            # SELinux would deny the mounts, and relabelling would change the files on the host.
            "--security-opt=label=disable",
            *("--hostname=kbuild", f"--user={user}", f"--workdir={sandbox.cwd}"),
            *self._limits(),
            *(["--http-proxy=false", "--read-only-tmpfs=false"] if self.name == "podman" else []),
            # Under Docker's userns-remap, the caller's id would own nothing that is mounted.
            *(["--userns=host"] if self.name == "docker" and not self._rootless else []),
            *(["--tty"] if interactive and sys.stdin.isatty() else []),
        ]
        mounts, env = list(sandbox.mounts), {"PATH": LOCKED_PATH}
        if self._own_image:
            # The image's compilers come first, and the lock supplies what it lacks.
            mounts += [Mount(Path(f"{self._toolchain.root}{path}"), path) for path in (PREFIX, BASELINE)]
            path = f"{self._image_env.get('PATH', '/usr/local/bin:/usr/bin:/bin')}:{PREFIX}/bin"
            # Named, CMake takes them from PATH. Otherwise it would look in the lock's prefix first.
            env = {"CC": "cc", "CXX": "c++", "CUDACXX": "nvcc", **self._image_env, "PATH": path}
        # Engines add variables of their own, and proxy passwords from the client's settings: `env -i` drops them.
        variables = [f"{name}={value}" for name, value in sandbox.variables(env).items()]
        inside = [f"--entrypoint={self.tool('env')}", self.image, "-i", *variables, *self.tethered(argv, interactive)]
        remove = [*self._program, "rm", "--force", *(["--time=0"] if self.name == "podman" else []), container]
        return Command([*self._program, "run", *options, *map(_mount_option, mounts), *inside], cleanup=remove)

    def _limits(self) -> list[str]:
        """podman's defaults are above the hard limits of some hosts, and then no container starts."""
        if self.name != "podman":
            return []
        # podman lowers its own limit on processes to pid_max, and cannot then give a container more.
        wanted = {"nofile": (resource.RLIMIT_NOFILE, 1 << 20), "nproc": (resource.RLIMIT_NPROC, _pid_max())}
        hard = {name: (resource.getrlimit(kind)[1], most) for name, (kind, most) in wanted.items()}
        limits = {name: most if limit < 0 else min(limit, most) for name, (limit, most) in hard.items()}
        return [f"--ulimit={name}={limit}:{limit}" for name, limit in limits.items()]

    def _call(self, *args: str, timeout: float | None = None) -> Finished:
        return run(Command([*self._program, *args]), timeout=timeout)

    def _inspect(self) -> bool:
        result = self._call("image", "inspect", "--format", "{{json .Config.Env}}", self.image)
        if result.ok:
            self._image_env = dict(line.split("=", 1) for line in json.loads(result.stdout) or () if "=" in line)
        return result.ok

    def _fetch_image(self, notify: Listener) -> str | None:
        with locked(cache.cache_root() / "locks" / f"{self.name}-image"):
            if self._inspect():
                return None
            task = f"{self.name} image"
            notify(Progress(task, "pulling" if self._own_image else "importing"))
            if self._own_image:
                result = self._call("pull", self.image)
            else:
                command = Command([*self._program, "import", "-", self.image])
                result = run(command, feed=lambda pipe: write_rootfs(self._toolchain.root, pipe))
            notify(Progress(task, "ready" if result.ok else "failed", finished=True))
        return None if result.ok and self._inspect() else result.tail(3)


def _mount_option(mount: Mount) -> str:
    """`--mount` takes CSV, which can hold any path. `--volume` cannot hold a colon."""
    fields = ["type=bind", f"source={mount.host}", f"target={mount.guest}", *([] if mount.writable else ["readonly"])]
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(fields)
    return f"--mount={text.getvalue()}"


def _pid_max() -> int:
    return int(Path("/proc/sys/kernel/pid_max").read_text())
