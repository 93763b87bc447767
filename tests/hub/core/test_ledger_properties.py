from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from covey.hub.db import tables
from covey.hub.runs.lifecycle import ACTIVE_STATES

indexes = st.integers(0, 11)
amounts = st.integers(1, 9000).map(lambda cents: cents / 100)
execution_modes = st.sampled_from([None, None, "swarm", "open", "exclusive"])


def test_credits_are_conserved_under_random_operations(hub_server):
    owner = hub_server.create_user(10_000)
    owner.put("/task/swarm-policy", maxFailoverRetries=1)
    workers = [hub_server.create_worker(max_load=20) for _ in range(3)]
    by_id = {worker.id: worker for worker in workers}

    def try_post(client, path, **body):
        assert client.request("POST", path, json=body).status_code < 500

    class LedgerStateMachine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.runs = []

        def select_rows(self, repository, index, states):
            rows = [
                row
                for run in self.runs
                for row in hub_server.find_rows(repository, run_id=run)
                if row.state in states
            ]
            return rows[index % len(rows) :][:1] if rows else []

        @initialize(posts=st.lists(st.tuples(amounts, execution_modes), min_size=3, max_size=4))
        def post_bounties(self, posts):
            for amount, execution_mode in posts:
                self.runs.append(
                    owner.create_bounty(
                        amount,
                        execution_mode=execution_mode,
                        provider_node_id=execution_mode and workers[0].id,
                    )
                )

        @rule(
            index=indexes,
            worker_index=indexes,
            next_action=st.sampled_from(["complete", "split", "fail", "hold", "complete"]),
        )
        def claim_task(self, index, worker_index, next_action):
            for task in self.select_rows(tables.tasks, index, {"open"}):
                try_post(workers[worker_index % 3], "/a2a/work/claim", task_id=task.id)
            self.apply_action(index, next_action)

        @rule(index=indexes, action=st.sampled_from(["complete", "split", "fail", "release"]))
        def finish_assignment(self, index, action):
            self.apply_action(index, action)

        def apply_action(self, index, action, states=ACTIVE_STATES):
            paths = {"split": "task/propose-decomposition", "release": "task/release"}
            parts = [{"title": "a", "weight": 0.333}, {"title": "b", "weight": 0.5}]
            for assignment in self.select_rows(tables.assignments, index, states if action != "hold" else ()):
                body = {
                    "assignment_id": assignment.id,
                    "task_id": assignment.task_id,
                    "result": "r",
                    "subtasks": parts,
                }
                try_post(by_id[assignment.node_id], f"/a2a/{paths.get(action, f'work/{action}')}", **body)

        @rule(index=indexes)
        def answer_late(self, index):
            self.apply_action(index, "complete", {"expired", "failed", "cancelled", "completed"})

        @rule(minutes=st.sampled_from([11, 31]))
        def advance_clock(self, minutes):
            hub_server.advance_clock(minutes)

        @rule(index=indexes, worker_index=indexes)
        def claim_and_time_out(self, index, worker_index):
            self.claim_task(index, worker_index, "hold")
            hub_server.advance_clock(31)

        @rule(index=indexes, decision=st.sampled_from(["accept", "accept", "reject", "cancel"]))
        def decide_answer(self, index, decision):
            run = self.runs[index % len(self.runs)]
            path = "/task/cancel" if decision == "cancel" else f"/bounty/{run}/{decision}"
            try_post(owner, path, task_id=run, feedback="Again")

        @invariant()
        def check_ledger_balances(self):
            hub_server.advance_clock(0)
            hub_server.check_ledger()
            active = Counter(
                assignment.node_id
                for assignment in hub_server.find_rows(tables.assignments)
                if assignment.state in ACTIVE_STATES
            )
            assert (
                Counter({row.subject: row.value for row in hub_server.find_rows(tables.counts, name="load")})
                == active
            )

        def teardown(self):
            for run in self.runs:
                try_post(owner, f"/bounty/{run}/accept")
                try_post(hub_server.admin, "/task/cancel", task_id=run)
            hub_server.check_ledger()

    run_state_machine_as_test(
        LedgerStateMachine, settings=settings(max_examples=10, stateful_step_count=25, phases=["generate"])
    )
    assert {"settled", "cancelled"} <= {run.status for run in hub_server.find_rows(tables.runs)}
    assert {"completed", "expired", "failed"} <= {
        assignment.state for assignment in hub_server.find_rows(tables.assignments)
    }
