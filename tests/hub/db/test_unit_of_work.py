"""Read caching and write buffering do not change a transaction's observable behaviour."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from covey.config.hub_settings import HubSettings
from covey.config.state_directory import StateDirectory
from covey.hub.db import counters
from covey.hub.db.prefetch_query import Lookup, PrefetchQuery
from covey.hub.db.tables import Fact, Job, facts, jobs, users
from covey.hub.server.assembly import create_hub
from tests.hub.databases import execute_sql
from tests.support.waiting import wait_until

OPERATIONS = "insert insert update update get find load prefetch discard raw savepoint"
SUBJECTS = ["a", "b", "é'%s$1"]
JOBS_QUERY = PrefetchQuery(Lookup(jobs, "subject", "subjects"), Lookup(facts, "id", jobs.c.kind))


@pytest.fixture
def hub(database, tmp_path):
    with contextlib.closing(
        create_hub(StateDirectory(tmp_path), HubSettings(hub_database=database))
    ) as opened:
        yield opened


class RollbackError(Exception):
    """Rolls back a savepoint."""


def apply_random_operations(tx, model, rng, step_count):
    """Apply `step_count` random operations to the jobs table and to `model`, a dict of its expected rows."""
    for _ in range(step_count):
        subject, name = rng.choice(SUBJECTS), rng.choice([*model, "absent"])
        subject_jobs = sorted(
            (job for job in model.values() if job.subject == subject), key=lambda job: job.id
        )
        match rng.choice(OPERATIONS.split()):
            case "insert":
                job = Job(f"j{rng.getrandbits(60)}", "q", "k", subject, 2**40, {"text": "\0\ud83d"})
                jobs.insert_rows(tx, job)
                model[job.id] = job
            case "update" if name in model:
                changes = rng.choice([{"attempts": rng.randrange(9)}, {"detail": [subject, None]}])
                jobs.update_row(tx, replace(model[name]), **changes)
                model[name] = replace(model[name], **changes)
            case "get":
                assert jobs.get_row(tx, name, lock=rng.random() < 0.2) == model.get(name)
            case "find":
                assert jobs.find_rows(tx, subject=subject, order="-id", limit=3) == subject_jobs[::-1][:3]
            case "load":
                assert len(jobs.prefetch_rows(tx, "subject", [subject])) == len(subject_jobs)
            case "prefetch":
                JOBS_QUERY.prefetch_rows(tx, subjects=rng.sample(SUBJECTS, 2))
                assert facts.get_row(tx, "k") == Fact("k", "v")
            case "discard" if rng.random() < 0.4:
                jobs.delete_unlocked(tx, "subject", subject)
                for job in subject_jobs:
                    del model[job.id]
            case "raw" if rng.random() < 0.3:
                assert jobs.delete_rows(tx, jobs.c.id == name) == bool(model.pop(name, None))
            case "savepoint":
                savepoint_model = dict(model)
                with contextlib.suppress(RollbackError), tx.begin_savepoint():
                    apply_random_operations(tx, savepoint_model, rng, step_count // 5)
                    if rng.random() < 0.5:
                        raise RollbackError
                    model.clear()
                    model.update(savepoint_model)


def test_random_reads_writes_and_savepoints_match_model(hub):
    rng, model = random.Random(1), {}
    hub.run_transaction(lambda tx: facts.insert_rows(tx, Fact("k", "v")))
    for _ in range(25):
        hub.run_transaction(lambda tx: apply_random_operations(tx, model, rng, 30))
        assert {job.id: job for job in hub.run_transaction(jobs.find_rows)} == model


# SQLite has only one writer.
@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_acquiring_lock_invalidates_cached_reads(hub):
    job = Job("j", "q", "k", "a", 0)
    hub.run_transaction(lambda tx: jobs.insert_rows(tx, job))

    def read_twice(tx):
        assert jobs.require_row(tx, "j").attempts == jobs.find_rows(tx, subject="a")[0].attempts == 0
        hub.run_transaction(lambda other: jobs.update_row(other, job, attempts=1))
        users.require_row(tx, users.find_rows(tx)[0].id, lock=True)
        assert jobs.require_row(tx, "j").attempts == jobs.find_rows(tx, subject="a")[0].attempts == 1

    hub.run_transaction(read_twice)


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_combined_writes_lock_rows_by_table_name_and_counters_last(hub, database):
    fact, job = Fact("k", "v"), Job("j", "q", "k", "a", 0)

    def insert_rows(tx):
        facts.insert_rows(tx, fact)
        jobs.insert_rows(tx, job)
        counters.increment_counter(tx, "test", "a")

    def update_rows(tx):
        counters.increment_counter(tx, "test", "a")
        users.update_row(tx, users.find_rows(tx)[0], approval="supervised")
        jobs.update_row(tx, job, attempts=1)
        facts.update_row(tx, fact, value="w")

    def block_update(tx):
        jobs.require_row(tx, "j", lock=True)
        update = executor.submit(hub.run_transaction, update_rows)
        is_blocked = "SELECT 1 FROM pg_locks WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))"
        wait_until(lambda: tx.driver.fetch_all(is_blocked))
        unlocked_counts = [
            len(execute_sql(database, f"SELECT 1 FROM {rows} FOR UPDATE SKIP LOCKED"))
            for rows in ("facts WHERE id = 'k'", "users", "counts WHERE name = 'test'")
        ]
        assert unlocked_counts == [0, 1, 1]
        return update

    hub.run_transaction(insert_rows)
    with ThreadPoolExecutor(1) as executor:
        hub.run_transaction(block_update).result()
    assert hub.run_transaction(lambda tx: counters.read_counter(tx, "test", "a")) == 2


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_rollback_discards_writes_and_keeps_prepared_statements(hub):
    def list_prepared(tx):
        return tx.driver.fetch_all("SELECT name FROM pg_prepared_statements")

    def insert_and_fail(tx):
        facts.insert_if_absent(tx, Fact("k", "v"))
        raise RollbackError

    # psycopg prepares a statement once it has run five times.
    for _ in range(6):
        hub.run_transaction(lambda tx: facts.get_row(tx, "k"))
    prepared_names = hub.run_transaction(list_prepared)
    with pytest.raises(RollbackError):
        hub.run_transaction(insert_and_fail)
    assert hub.run_transaction(list_prepared) == prepared_names != []
    assert hub.run_transaction(lambda tx: facts.get_row(tx, "k")) is None
