# podman, a private Docker daemon and an unprivileged user, for the runners' contract tests. A browser for the pages,
# and an editor's language server and a debugger for `develop`.

export KBUILD_TEST_USER=kbuild-test

install_engines() {
  export DEBIAN_FRONTEND=noninteractive
  apt-get update -qq
  apt-get install -y -qq --no-install-recommends \
    make gcc g++ git openssl python3 python3-venv podman runc docker.io uidmap fuse-overlayfs \
    gcc-aarch64-linux-gnu libc6-dev-arm64-cross chromium clangd-19 gdb >/dev/null
  id "$KBUILD_TEST_USER" >/dev/null 2>&1 || useradd --create-home --groups docker "$KBUILD_TEST_USER"
}

# With its own folders and socket, and no networking, it disturbs no daemon that the machine has.
start_docker() {
  docker_home=$(mktemp -d /var/tmp/kbuild-docker.XXXXXX)
  chmod 755 "$docker_home"
  export DOCKER_HOST="unix://$docker_home/socket"
  PATH=$PATH:/usr/sbin dockerd --host "$DOCKER_HOST" --data-root "$docker_home/data" --exec-root "$docker_home/exec" \
    --pidfile "$docker_home/pid" --bridge=none --iptables=false --ip-forward=false --ip-masq=false \
    >"$docker_home/log" 2>&1 &
  docker_pid=$!
  for _ in $(seq 60); do
    docker version >/dev/null 2>&1 && return
    sleep 1
  done
  cat "$docker_home/log" >&2
  return 1
}

stop_docker() {
  kill "$docker_pid" && wait "$docker_pid" || true
  rm -rf "$docker_home" || true
}
