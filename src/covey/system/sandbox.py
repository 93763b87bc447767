"""Setup of the process in which a sealed tool runs."""

import os
import sys


def get_minimal_environment() -> dict[str, str]:
    """Return only the variables that Python needs to start and to find this installation."""
    required = {"SYSTEMROOT": os.environ["SYSTEMROOT"]} if sys.platform == "win32" else {}
    return required | {"PYTHONPATH": os.pathsep.join(path for path in sys.path if os.path.isabs(path))}


def disable_core_dumps() -> None:
    """Disable core dumps, which would write keys and plaintext to disk."""
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


# Other platforms have no fork, or the WebAssembly runtime's trap handler does not survive one.
CAN_FORK = sys.platform == "linux"


def fork_per_run() -> None:
    """Return in a new child process each time the previous child exits cleanly. Without `CAN_FORK`, return
    once.
    """
    if sys.platform == "linux":
        while child_pid := os.fork():
            if os.waitpid(child_pid, 0)[1]:
                os._exit(1)
