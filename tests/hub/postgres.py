"""A temporary PostgreSQL server that listens on a Unix socket in its own directory."""

import contextlib
import glob
import os
import shutil
import subprocess
import tempfile
from pathlib import Path


def find_bin_directory():
    initdb_path = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    return initdb_path and Path(initdb_path).resolve().parent


class PostgresServer:
    """A PostgreSQL cluster that can be stopped and restarted."""

    def __init__(self, directory, durable):
        self._directory, self._durable = directory, durable
        self.url = f"postgresql://covey@/{{}}?host={directory}"
        """With {} in place of a database's name."""
        # PostgreSQL does not run as root.
        self._user = "postgres" if hasattr(os, "geteuid") and os.geteuid() == 0 else None
        if self._user:
            shutil.chown(directory, self._user)
        self._run_program("initdb", "--no-sync", "-A", "trust", "-U", "covey", "-E", "UTF8", "--no-locale")

    def start(self):
        options = f"-k {self._directory} -c listen_addresses= -c fsync={'on' if self._durable else 'off'}"
        self._run_program("pg_ctl", "-w", "-l", f"{self._directory}/log", "-o", options, "start")

    def stop(self, mode="immediate"):
        """Immediate is a crash: the next start recovers from the write-ahead log."""
        if Path(self._directory, "data", "postmaster.pid").exists():
            self._run_program("pg_ctl", "-m", mode, "stop")

    def _run_program(self, program, *arguments):
        command = [find_bin_directory() / program, "-D", f"{self._directory}/data", *arguments]
        subprocess.run(
            command, user=self._user, cwd=self._directory, check=True, capture_output=True, timeout=60
        )


@contextlib.contextmanager
def run_postgres(*, durable=False):
    with tempfile.TemporaryDirectory(prefix="pg") as directory:
        server = PostgresServer(directory, durable)
        server.start()
        try:
            yield server
        finally:
            server.stop()


@contextlib.contextmanager
def serve_postgres(*, durable=False):
    """Yield a database URL template, with {} for the database name."""
    with run_postgres(durable=durable) as server:
        yield server.url
