"""`python -m tests.simulation FIRST COUNT` runs those seeds, and prints each that violates an invariant."""

import gc
import hashlib
import sys
import time
from collections import Counter

from tests.simulation.scenario import simulate_seed


def main(first_seed, count):
    gc.freeze()
    gc.set_threshold(50_000)
    totals, traffic, failure_count = Counter(), hashlib.sha256(), 0
    for seed in range(first_seed, first_seed + count):
        try:
            trace, counts = simulate_seed(seed)
        except Exception as error:
            failure_count += 1
            print(f"seed {seed}: {error!r:.600}", flush=True)
        else:
            totals += counts
            traffic.update(trace.encode())
        if (completed_count := seed - first_seed + 1) % 500 == 0:
            print(f"{completed_count} seeds, {failure_count} failed", file=sys.stderr)
    print(
        f"{count} seeds, {failure_count} failed, traffic {traffic.hexdigest()[:16]}", sorted(totals.items())
    )
    cpu_seconds = time.process_time()
    print(f"{cpu_seconds:.0f} s of CPU, {count / cpu_seconds:.1f} seeds a second", file=sys.stderr)
    return bool(failure_count)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
