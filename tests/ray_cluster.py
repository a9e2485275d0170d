"""Starts a real Ray cluster on loopback, in which each node has a cache of its own."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from support import free_ports, new_cache, wait_for

HOST = "127.0.0.2"  # Ray would replace 127.0.0.1 with the machine's outer address.
LOOPBACK = {"RAY_USAGE_STATS_ENABLED": "0", "no_proxy": HOST}
LOOPBACK |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(16).hex()}
COMPILERS = ("cc1plus", "cicc", "cudafe++", "ptxas")


def descendants(pid):
    for task in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in map(int, task.read_text().split()):
            yield child
            yield from descendants(child)


def stop_a_compiler_below(pid):
    """Return the id of a compiler that has been stopped before it could end, or None."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # Processes come and go during the search.
        for child in descendants(pid):
            if Path(f"/proc/{child}/comm").read_text().strip() in COMPILERS:
                os.kill(child, signal.SIGSTOP)
                status = Path(f"/proc/{child}/status")
                if wait_for(lambda path=status: re.search(r"State:\t([TZ])", path.read_text()), "it stop")[1] == "T":
                    return child
    return None


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.nodes = {}
        self.warm = {"KBUILD_CACHE_DIR": os.environ["KBUILD_CACHE_DIR"]}  # A node with this cache compiles little.
        port, client = free_ports(2)
        self.address = f"{HOST}:{port}"
        self.client = f"ray://{HOST}:{client}"
        checks = {"health_check_initial_delay_ms": 1000, "health_check_period_ms": 1000}
        options = [f"--port={port}", f"--ray-client-server-port={client}", f"--system-config={json.dumps(checks)}"]
        self._start(
            "head", ["--head", "--num-cpus=0", "--include-dashboard=false", "--disable-usage-stats", *options], {}
        )

    def join(self, name, *options, env=None):
        self._start(name, [f"--address={self.address}", "--num-cpus=1", f"--memory={2 << 30}", *options], env or {})

    def _start(self, name, options, env):
        log = self.folder / f"{name}.log"
        argv = [Path(sys.executable).with_name("ray"), "start", "--block", f"--node-name={name}", *options]
        argv += [f"--node-ip-address={HOST}", f"--object-store-memory={100 << 20}", f"--temp-dir={self.folder}/ray"]
        argv += ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
        own = {"KBUILD_CACHE_DIR": str(new_cache(self.folder / name)), "PYTHONUNBUFFERED": "1"}
        env = os.environ | LOOPBACK | own | env
        with log.open("w") as output:
            node = subprocess.Popen(argv, env=env, cwd="/", stdout=output, stderr=output, start_new_session=True)
        self.nodes[name] = node
        wait_for(lambda: node.poll() is not None or "Ray runtime started" in log.read_text(), f"{name} start")
        assert node.poll() is None, log.read_text()

    @contextlib.contextmanager
    def in_the_middle_of_a_step(self, name):
        """Hold the node in a compile. Its progress lines would not do, since they may come after the step has ended."""
        compiler = os.pidfd_open(wait_for(lambda: stop_a_compiler_below(self.nodes[name].pid), f"{name} compile"))
        try:
            yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(compiler, signal.SIGCONT)
            os.close(compiler)

    def kill(self, name):
        node = self.nodes.pop(name)
        os.killpg(node.pid, signal.SIGKILL)
        node.wait()
