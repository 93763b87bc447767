import subprocess
import sys

import psutil
import pytest

from tests.support.machines import has_exited
from tests.support.waiting import wait_until

EXIT_AFTER_SPAWN_SCRIPT = """
import os, subprocess, sys
from covey.system.child_processes import ChildProcesses

children, popen = ChildProcesses(), subprocess.Popen

def start_and_die(*arguments, **options):
    print(popen(*arguments, **options).pid, flush=True)
    os._exit(0)

subprocess.Popen = start_and_die
children.start_process([sys.executable, "-c", "import time; time.sleep(60)"], ".", os.environ)
"""


@pytest.mark.posix
def test_child_is_killed_when_parent_exits_immediately_after_spawn():
    pid = int(subprocess.check_output([sys.executable, "-c", EXIT_AFTER_SPAWN_SCRIPT], timeout=30))

    def has_child_exited():
        try:
            return has_exited(psutil.Process(pid))
        except psutil.NoSuchProcess:
            return True

    wait_until(has_child_exited)
