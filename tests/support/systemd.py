"""A real `systemd --user`, with its own home, runtime directory, cgroup and mount namespace."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.programs import require_program
from tests.support.waiting import wait_until

# systemd moves every process of its cgroup, so it gets a new one, which the namespace shows as the root.
_START_SCRIPT = """
echo $$ > "$1/cgroup.procs"
exec unshare --cgroup --mount sh -ec '
  mount -t cgroup2 none /sys/fs/cgroup
  mount -t tmpfs none /run
  mkdir -p /run/systemd/system
  exec "$0" --user --log-target=console
' "$2"
"""
_EXIT_UNITS = ("exit.target", "shutdown.target", "systemd-exit.service")


class UserManager:
    """Commands that run with `environment` reach only this manager."""

    def __init__(self, home, runtime_directory, cgroup):
        self.environment = {"HOME": str(home), "XDG_RUNTIME_DIR": str(runtime_directory)}
        self.unit_directory = home / ".config/systemd/user"
        self._log_path = home / "systemd.log"
        self._cgroup = cgroup
        self._process = None
        # These replace the system's user units, so that no other service starts.
        self.unit_directory.mkdir(parents=True)
        for name in ("default.target", "basic.target"):
            (self.unit_directory / name).write_text("[Unit]\nDescription=Test session\n")
        for name in _EXIT_UNITS:
            shutil.copy(f"/usr/lib/systemd/user/{name}", self.unit_directory)

    def log_in(self):
        systemd = require_program("systemd", path="/usr/lib/systemd:/lib/systemd")
        unit_path = f"{self.unit_directory}:{self.environment['XDG_RUNTIME_DIR']}/systemd/user"
        self._cgroup.mkdir()
        with self._log_path.open("ab") as log:
            self._process = subprocess.Popen(
                ["sh", "-ec", _START_SCRIPT, "sh", self._cgroup, systemd],
                env={**self.environment, "PATH": "/usr/bin:/bin", "SYSTEMD_UNIT_PATH": unit_path},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        wait_until(lambda: self._process.poll() is not None or self.run_systemctl("is-active default.target"))
        assert self._process.poll() is None, self._log_path.read_text()

    def log_out(self):
        """Stop every unit in order, as logind has the manager do."""
        if self._process.poll() is None:
            self._process.terminate()
            self._process.wait(60)
        for directory, _, _ in os.walk(self._cgroup, topdown=False):
            os.rmdir(directory)

    def run_systemctl(self, arguments):
        """Return the output, or "" if the command fails."""
        command = [require_program("systemctl"), "--user", *arguments.split()]
        result = subprocess.run(command, env=self.environment, capture_output=True, text=True, timeout=60)
        return "" if result.returncode else result.stdout.strip()


@contextlib.contextmanager
def start_user_manager(home):
    require_program("unshare")
    require_program("systemctl")
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    mount_point = next((fields[1] for fields in mounts if fields[2] == "cgroup2"), None)
    can_unshare = (
        subprocess.run(["unshare", "--cgroup", "--mount", "true"], capture_output=True).returncode == 0
    )
    own_cgroup = Path(f"{mount_point}{Path('/proc/self/cgroup').read_text().rpartition('0::')[2].strip()}")
    if not (mount_point and can_unshare and os.access(own_cgroup, os.W_OK)):
        pytest.skip("needs a writable cgroup, and the right to create namespaces")
    # A socket's path has at most 107 bytes, which pytest's directories can exceed.
    with tempfile.TemporaryDirectory(prefix="covey-run-") as runtime_directory:
        manager = UserManager(home, runtime_directory, own_cgroup / Path(runtime_directory).name)
        try:
            manager.log_in()
            yield manager
        finally:
            manager.log_out()
