import gc
import os
import signal
import sys
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings

from tests.support.cluster import Cluster
from tests.support.machines import Machine
from tests.support.platforms import needs_posix

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# The default threshold spends seconds traversing the objects that the tests import.
gc.set_threshold(50_000)

# A suite started in the background ignores SIGINT, and the commands that it interrupts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    if sys.platform == "win32":
        for item in filter(needs_posix, items):
            item.add_marker(pytest.mark.skip(reason="needs POSIX"))


def pytest_unconfigure(config):
    """End with one line that says what was skipped."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if reporter and (reports := reporter.stats.get("skipped")) and not hasattr(config, "workerinput"):
        counts = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in reports)
        reasons = "; ".join(f"{reason} ({count})" for reason, count in counts.most_common())
        reporter.write_line(f"Skipped: {reasons}.")


@pytest.fixture(scope="session", autouse=True)
def scratch_home(tmp_path_factory):
    """Isolate tests from the developer's settings and home directory."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("COVEY_", "P2PA_")) and name not in ("COVEY_VECTORS", "P2PA_DIR"):
                patch.delenv(name)
        home = tmp_path_factory.mktemp("home")
        patch.setenv("HOME", str(home))
        patch.setenv("USERPROFILE", str(home))
        for name in ("APPDATA", "LOCALAPPDATA", "XDG_CONFIG_HOME", "DBUS_SESSION_BUS_ADDRESS"):
            patch.delenv(name, raising=False)
        # The developer's service manager and session bus are found through this directory.
        patch.setenv("XDG_RUNTIME_DIR", str(tmp_path_factory.mktemp("runtime")))
        patch.setenv("COVEY_NOTIFY_DESKTOP", "false")
        yield home


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture
def machine(tmp_path):
    """Return a factory for real nodes, and stop any that the test leaves running."""
    machines = []

    def create_machine(label="laptop", **node_settings):
        machines.append(Machine(tmp_path, label, **node_settings))
        return machines[-1]

    yield create_machine
    for started_machine in machines:
        started_machine.stop_node()


@pytest.fixture
async def cluster(tmp_path):
    """An in-process cluster. It needs the virtual-time event loop: see tests/support/virtual_time.py."""
    new_cluster = Cluster(tmp_path)
    yield new_cluster
    await new_cluster.close()
