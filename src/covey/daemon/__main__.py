"""Entry point of the node process: `python -m covey.daemon STATE_DIRECTORY`. Clients start it on demand."""

import gc
import json
import logging
import os
import sys

from filelock import FileLock, Timeout

from covey.config import endpoint
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.system.streams import configure_standard_streams


def main() -> None:
    configure_standard_streams()
    state_directory = StateDirectory(sys.argv[1])
    state_directory.ensure_exists()
    os.umask(0o077)
    # Lock before the slow imports, so that a second node exits quickly. The OS releases the lock on any exit.
    lock = FileLock(state_directory.get_path(endpoint.LOCK_FILE))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        sys.exit(endpoint.EXIT_ALREADY_RUNNING)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("covey").setLevel(logging.INFO)
    # Disable garbage collection until startup ends: imports and loading allocate many objects and free none.
    gc.disable()
    from covey.daemon.lifecycle import run_node

    try:
        run_node(state_directory, lock.release)
    except (CoveyError, OSError) as error:
        sys.exit(json.dumps({endpoint.STARTUP_ERROR_FIELD: str(error)}, ensure_ascii=False))


if __name__ == "__main__":
    main()
