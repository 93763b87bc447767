"""The process that a unit starts. It records how it ends, and decides whether it may be restarted."""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING

import click

from covey import __version__
from covey.cli.node_control import call_if_running
from covey.cli.progress import log_progress
from covey.client.service_store import StoredService
from covey.errors import CoveyError
from covey.operations.admin import StopNode
from covey.protocol.usage import Usage
from covey.system.services import get_service_manager
from covey.system.services.base import MAX_START_COUNT, START_WINDOW_SECONDS

if TYPE_CHECKING:
    from covey.worker.options import WorkerOptions

_MAX_LOG_BYTES = 4 * 1024 * 1024

OptionParser = Callable[[list[str]], "WorkerOptions"]


def run_service(service: StoredService, parse_options: OptionParser) -> int:
    """Run `service`, and return its exit status. Only a crash leads to a restart.

    An error that Covey reports, such as a missing login or --max-failures, would recur at every restart.
    """
    final_failure_status = get_service_manager().final_failure_status
    if not service.exists:
        log_progress(f"{service.state_directory.path} has no service {service.name!r}.")
        return final_failure_status
    try:
        if not service.count_start():
            raise CoveyError(
                f"It crashed {MAX_START_COUNT} times in {START_WINDOW_SECONDS // 60} minutes.",
                code="service_crash_loop",
            )
        _redirect_output(service)
        service.update_record(phase="starting", reason="", pid=os.getpid(), version=__version__)
        definition = service.read_definition()
        os.environ.update(definition.environment, COVEY_CONFIG_DIR=service.state_directory.path)
        os.environ.pop("COVEY_SPACE", None)
        if service.is_node:
            _execute_node(service)
        else:
            os.chdir(definition.directory)
            _PoolService(service).run(parse_options(definition.arguments))
    except (CoveyError, OSError, click.ClickException) as error:
        reason = _describe_error(error)
        service.update_record(phase="failed", reason=reason)
        if not service.is_node:
            from covey.worker.pool_reporter import send_pool_event

            log_progress(f"failed: {reason}")
            summary = "`covey service status` gives the reason"
            send_pool_event(service.state_directory, "failed", service.name, summary, start_node=True)
        return final_failure_status
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def _execute_node(service: StoredService) -> None:
    """Replace this process with the node, after stopping one that a client started."""
    path = service.state_directory.path
    call_if_running(service.state_directory, StopNode())
    os.chdir(path)
    os.execv(sys.executable, [sys.executable, "-P", "-m", "covey.daemon", path])


class _PoolService:
    def __init__(self, service: StoredService) -> None:
        self._service = service
        self._lock = threading.RLock()

    def run(self, options: WorkerOptions) -> None:
        from covey.cli.commands.work import run_pool
        from covey.worker.pool import WorkerPool

        service = self._service
        self._log(f"service {service.name} starts on {time.strftime('%Y-%m-%d')}, with Covey {__version__}")
        with contextlib.closing(WorkerPool(service.state_directory, options, self._log)) as pool:
            pool.budget.add_usage(service.read_record().usage)
            pool.budget.on_usage = self._save_usage
            run_pool(pool, on_ready=lambda: service.update_record(phase="running"))
        if pool.aborted.is_set():
            service.update_record(phase="stopped")
        elif pool.budget.is_exhausted:
            use = pool.budget.budget.describe_use(pool.budget.usage)
            reason = f"It has used {use}. `covey service install` gives it a new budget."
            service.update_record(phase="finished", reason=reason)
        else:
            reason = "--until-empty, --max-tasks or --max-time ended it. It runs again at the next start."
            service.update_record(phase="finished", reason=reason)

    def _save_usage(self, usage: Usage) -> None:
        # A full disk must not fail the attempt that reports usage.
        with self._lock, contextlib.suppress(OSError):
            self._service.update_record(usage=usage)

    def _log(self, text: str) -> None:
        with self._lock:
            with contextlib.suppress(OSError):
                if os.fstat(sys.stderr.fileno()).st_size > _MAX_LOG_BYTES:
                    _redirect_output(self._service)
            log_progress(text)


def _redirect_output(service: StoredService) -> None:
    """Append stdout and stderr to the log of `service`, which is first rotated if it is too large."""
    path = service.log_path
    if path.exists() and path.stat().st_size > _MAX_LOG_BYTES:
        path.replace(f"{path}.old")
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(descriptor, stream.fileno())
    os.close(descriptor)


def _describe_error(error: Exception) -> str:
    if isinstance(error, click.ClickException):
        return error.format_message()
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return str(error)
