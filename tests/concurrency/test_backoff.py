import random
import subprocess
import sys

from covey.concurrency.backoff import compute_backoff


def test_backoff_doubles_from_initial_seconds_up_to_max_seconds():
    assert [compute_backoff(count, 0.5, 3) for count in range(6)] == [0.5, 0.5, 1, 2, 3, 3]
    assert compute_backoff(10**6, 0.5, 3) == 3


def test_jitter_adds_up_to_a_quarter_and_is_reproducible():
    delays = [compute_backoff(3, 1, 60, random.Random(seed)) for seed in range(100)]
    assert len(set(delays)) == 100
    assert all(4 <= delay <= 5 for delay in delays)
    assert compute_backoff(3, 1, 60, random.Random(0)) == delays[0]


def test_importing_backoff_does_not_import_asyncio():
    script = "import sys, covey.concurrency.backoff; sys.exit('asyncio' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False, timeout=60).returncode == 0
