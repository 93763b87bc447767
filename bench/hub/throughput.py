"""Compares the hub with other queues on one durable PostgreSQL: python -m bench.hub.throughput [--rivals
PYTHON]
"""

import argparse
import functools
import json
import statistics
import subprocess
from pathlib import Path

import psycopg
import uvloop

from bench.hub import workloads
from bench.hub.cluster import create_database, run_cluster
from tests.hub.postgres import serve_postgres

BASELINES_SCRIPT = Path(__file__).with_name("baselines.py")


def format_rate(per_second):
    return f"{per_second:,.0f}/s"


def format_latency(times):
    p99 = statistics.quantiles(times, n=100, method="inclusive")[-1]
    return f"{statistics.median(times):.1f} ms, p99 {p99:.1f} ms"


def compare_single_requests(covey, baseline):
    yield "DBOS, defaults", baseline("dbos one_by_one 600", format_rate)
    yield "DBOS, tuned, 1 process, 1 client", baseline("dbos one_by_one 1000 polling=0.1", format_rate)
    for processes in (2, 4):
        figure = baseline(f"dbos one_by_one 3000 polling=0.1 processes={processes}", format_rate)
        yield f"DBOS, tuned, {processes} processes", figure
    for processes, clients, count in ((1, 1, 300), (1, 16, 1000), (1, 128, 3000), (2, 400, 10_000)):
        figure = format_rate(covey(workloads.measure_single_requests, count, clients, processes=processes))
        yield f"Covey, {processes} processes, {clients} clients", figure
    figure = format_rate(covey(workloads.measure_single_requests, 4000, 400, paid=True, processes=2))
    yield "Covey, 2 processes, 400 clients, paid", figure


def compare_batches(covey, baseline):
    yield "procrastinate", baseline("procrastinate drain 4000 concurrency=3 processes=2", format_rate)
    yield "pgqueuer", baseline("pgqueuer drain 20000 batch=200 processes=2", format_rate)
    for processes in (1, 2):
        created, drained = covey(workloads.measure_batches, 8000, 4, 200, processes=processes)
        yield f"Covey, {processes} processes", f"{format_rate(drained)}, created at {format_rate(created)}"


def compare_dispatch_latency(covey, baseline):
    yield "DBOS, defaults", baseline("dbos handover 4", format_latency)
    yield "DBOS, tuned", baseline("dbos handover 200 polling=0.001", format_latency)
    yield "procrastinate", baseline("procrastinate handover 200", format_latency)
    yield "Covey", format_latency(covey(workloads.measure_dispatch_latency, 200))


def measure_large_swarm_dispatch(covey, baseline):
    yield "Covey, 10,000 agents", format_latency(covey(workloads.measure_dispatch, 300, 10_000))


MEASURES = {
    "one_by_one": compare_single_requests,
    "batches": compare_batches,
    "handover": compare_dispatch_latency,
    "dispatch": measure_large_swarm_dispatch,
}


def reset_server(server):
    """Drop old databases and checkpoint, so that no run pays for the writes of the previous one."""
    with psycopg.connect(server.format("postgres"), autocommit=True) as connection:
        for (name,) in connection.execute("SELECT datname FROM pg_database WHERE datname LIKE 'bench%'"):
            connection.execute(f"DROP DATABASE {name} WITH (FORCE)")
        connection.execute("CHECKPOINT")


def run_covey(server, options, workload, *arguments, processes=1, **keywords):
    reset_server(server)
    database = "" if options.sqlite else create_database(server)
    with run_cluster(database, options.embeddings, 1 if options.sqlite else processes) as cluster:
        return uvloop.run(workload(cluster, *arguments, **keywords))


def run_baseline(server, options, arguments, format_result):
    if not options.rivals:
        return "not run"
    reset_server(server)
    command = [options.rivals, "-P", BASELINES_SCRIPT, create_database(server), *arguments.split()]
    return format_result(
        json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=300).stdout)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", choices=MEASURES)
    parser.add_argument(
        "--rivals", help="a Python that has dbos, procrastinate, pgqueuer[asyncpg] and uvloop"
    )
    parser.add_argument("--sqlite", action="store_true", help="put the hub on SQLite instead")
    parser.add_argument("--embeddings", default="off", help="the hub's embedding model")
    options = parser.parse_args()
    with serve_postgres(durable=True) as server:
        covey, baseline = (functools.partial(run, server, options) for run in (run_covey, run_baseline))
        for name in options.measures or MEASURES:
            for label, figure in MEASURES[name](covey, baseline):
                print(f"| {name} | {label} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
