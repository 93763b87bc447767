"""Measures other PostgreSQL queues with no-op jobs. It runs in their environment, not Covey's.

python baselines.py URL BASELINE MEASURE COUNT [SETTING=NUMBER ...] prints JSON. Each run gets a new database.
"""

import asyncio
import json
import logging
import multiprocessing
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import uvloop

DEADLINE_SECONDS = 100
PAUSE_SECONDS = 0.01


def wait_until(url, query, count):
    deadline = time.monotonic() + DEADLINE_SECONDS
    with psycopg.connect(url, autocommit=True) as connection:
        while connection.execute(query).fetchone()[0] < count:
            assert time.monotonic() < deadline
            time.sleep(0.05)


def launch_dbos(url, name, polling, handle_job):
    from dbos import DBOS

    # DBOS sends no telemetry without a Conductor key or an OTLP endpoint.
    config = {"name": "bench", "system_database_url": url, "enable_otlp": False, "log_level": "ERROR"}
    DBOS(config=config | {"executor_id": name, "application_version": "1"})
    workflow = DBOS.workflow()(handle_job)
    DBOS.launch()
    queue = DBOS.register_queue("bench", polling_interval_sec=polling)
    return DBOS, lambda: queue.enqueue(workflow)


def run_dbos_process(url, name, count, polling, threads, ready, start, stop):
    def handle_job():
        pass

    dbos, enqueue = launch_dbos(url, name, polling, handle_job)
    enqueue().get_result()
    ready.release()
    start.wait()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda _: enqueue(), range(count)))
    stop.wait()
    dbos.destroy()


def dbos_one_by_one(url, count, polling=1.0, threads=1, processes=1):
    ready, start, stop = multiprocessing.Semaphore(0), multiprocessing.Event(), multiprocessing.Event()
    children = []
    try:
        # Start sequentially, since the first process creates the tables.
        for number in range(processes):
            arguments = url, f"executor{number}", count // processes, polling, threads, ready, start, stop
            children.append(multiprocessing.Process(target=run_dbos_process, args=arguments, daemon=True))
            children[-1].start()
            assert ready.acquire(timeout=DEADLINE_SECONDS)
        started_at = time.perf_counter()
        start.set()
        done = "SELECT count(*) FROM dbos.workflow_status WHERE status = 'SUCCESS'"
        wait_until(url, done, count + processes)
        return count / (time.perf_counter() - started_at)
    finally:
        stop.set()


def dbos_handover(url, count, polling=1.0):
    started, times = threading.Semaphore(0), []

    def handle_job():
        started.release()

    dbos, enqueue = launch_dbos(url, "executor", polling, handle_job)
    for _ in range(count + 1):
        time.sleep(PAUSE_SECONDS)
        started_at = time.perf_counter()
        enqueue()
        assert started.acquire(timeout=DEADLINE_SECONDS)
        times.append((time.perf_counter() - started_at) * 1000)
    dbos.destroy()
    return times[1:]


def create_procrastinate_app(url, handle_job):
    import procrastinate

    logging.getLogger("procrastinate").setLevel(logging.ERROR)
    app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=url, max_size=10))
    return app, app.task(name="job")(handle_job)


async def run_noop_job(*_):
    pass


async def fill_procrastinate(url, count):
    app, task = create_procrastinate_app(url, run_noop_job)
    async with app.open_async():
        await app.schema_manager.apply_schema_async()
        await task.batch_defer_async(*[{}] * count)


async def drain_procrastinate(url, begin, concurrency=1):
    app, _ = create_procrastinate_app(url, run_noop_job)
    async with app.open_async():
        begin()
        await app.run_worker_async(concurrency=concurrency, wait=False, install_signal_handlers=False)


async def procrastinate_handover(url, count):
    started, times = asyncio.Queue(), []

    async def handle_job():
        started.put_nowait(time.perf_counter())

    app, task = create_procrastinate_app(url, handle_job)
    async with app.open_async():
        await app.schema_manager.apply_schema_async()
        worker = asyncio.create_task(app.run_worker_async(install_signal_handlers=False))
        for _ in range(count + 1):
            await asyncio.sleep(PAUSE_SECONDS)
            started_at = time.perf_counter()
            await task.defer_async()
            times.append((await asyncio.wait_for(started.get(), DEADLINE_SECONDS) - started_at) * 1000)
        worker.cancel()
        await asyncio.wait([worker])
    return times[1:]


async def connect_pgqueuer(url):
    import asyncpg
    from pgqueuer import AsyncpgDriver, Queries

    return Queries(AsyncpgDriver(await asyncpg.connect(url)))


async def fill_pgqueuer(url, count):
    queries = await connect_pgqueuer(url)
    await queries.install()
    await queries.enqueue(["job"] * count, [None] * count, [0] * count)


async def drain_pgqueuer(url, begin, batch=10):
    from pgqueuer import QueueExecutionMode, QueueManager

    manager = QueueManager(await connect_pgqueuer(url))

    @manager.entrypoint("job")
    async def handle_job(_):
        pass

    begin()
    await manager.run(batch_size=batch, mode=QueueExecutionMode.drain)


DRAINS = {
    "procrastinate": (
        fill_procrastinate,
        drain_procrastinate,
        "SELECT count(*) FROM procrastinate_jobs WHERE status = 'succeeded'",
    ),
    "pgqueuer": (
        fill_pgqueuer,
        drain_pgqueuer,
        "SELECT count(*) FROM pgqueuer_log WHERE status = 'successful'",
    ),
}


def run_drain_process(baseline, url, barrier, settings):
    uvloop.run(DRAINS[baseline][1](url, lambda: barrier.wait(DEADLINE_SECONDS), **settings))


def measure_drain(baseline, url, count, processes=1, **settings):
    fill, _, done = DRAINS[baseline]
    uvloop.run(fill(url, count))
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("ANALYZE")
    barrier = multiprocessing.Barrier(processes + 1)
    for _ in range(processes):
        multiprocessing.Process(
            target=run_drain_process, args=(baseline, url, barrier, settings), daemon=True
        ).start()
    barrier.wait(DEADLINE_SECONDS)
    started_at = time.perf_counter()
    wait_until(url, done, count)
    return count / (time.perf_counter() - started_at)


def main():
    url, baseline, measure, count, *raw_settings = sys.argv[1:]
    settings = {name: json.loads(value) for name, value in (pair.split("=") for pair in raw_settings)}
    if measure == "drain":
        result = measure_drain(baseline, url, int(count), **settings)
    else:
        result = globals()[f"{baseline}_{measure}"](url, int(count), **settings)
    print(json.dumps(uvloop.run(result) if asyncio.iscoroutine(result) else result))


if __name__ == "__main__":
    main()
