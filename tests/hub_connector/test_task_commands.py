"""`covey top`, `agents`, `report` and `task` on a repository run, with real workers."""

import contextlib
import json

import pytest

from covey.operations.work import ListWork
from tests.hub_connector.harness import HUB_SETTINGS
from tests.hub_connector.repository_harness import RepositoryHarness, format_plan
from tests.support.listings import wait_for_attention, wait_for_listing
from tests.support.waiting import wait_until

pytestmark = pytest.mark.posix


def test_commands_cover_a_run_from_its_plan_to_its_merge(machine, tmp_path):
    host = machine("host", **HUB_SETTINGS)
    host.run_command("up", "--hub", "--work")
    with contextlib.closing(RepositoryHarness(tmp_path, host)) as swarm, host.open_client() as observer:

        def run_covey(*arguments):
            return swarm.owner.run_command(*arguments).stdout

        swarm.set_scripts(
            planner=format_plan("Add one", "Add two", "Add three"),
            builder="""until [ -e "$SCRATCH/go" ]; do sleep 0.05; done
                if [ $KEY$RUN = part-031 ]; then echo "Which word?"; echo COVEY_OUTCOME: needs_input
                else echo "Wrote $KEY" | tee $KEY; echo COVEY_OUTCOME: done; fi""",
        )
        worker_machine = swarm.add_clone("desk")
        swarm.start_worker(worker_machine, "--jobs", 3, "--retry-delay", 0)
        swarm.run_swarm("Count to three", status=3)
        name = wait_for_attention(observer, "plan").name
        assert run_covey("task", "list").splitlines()[1].split()[:2] == [name, "needs_input"]
        assert "3. Add three" in run_covey("task", "show", name)
        assert "Confirmed" in run_covey("task", "approve", name)

        wait_for_listing(observer, ListWork(kinds=["step"]), lambda each: each.counts["running"] == 4)
        step_names = [f"{name}-part-0{number}" for number in (1, 2, 3)]
        top = run_covey("top")
        assert "3 running" in top
        for output in (top, run_covey("agents"), run_covey("task", "list")):
            assert all(
                any(step in line and "desk/" in line for line in output.splitlines()) for step in step_names
            )
        assert len(json.loads(run_covey("task", "list", "--json"))) == 4
        assert "as an instruction" in run_covey("task", "edit", step_names[0], "--detail", "Use English")
        assert "priority" in swarm.owner.run_expecting_error("task", "edit", step_names[2], "-p", "9")
        assert "only whole runs" in swarm.owner.run_expecting_error("task", "cancel", step_names[2])

        (swarm.scratch / "go").touch()
        wait_for_attention(observer, "question")
        assert "Which word?" in run_covey("top").partition("Agents")[0]
        run_covey("task", "answer", step_names[2], "Any word")
        wait_for_attention(observer, "acceptance")
        assert "Any word" in swarm.read_prompt("part-03", 2)
        assert "Use English" in swarm.read_prompt("part-01", 2)
        assert json.loads(run_covey("task", "diff", step_names[0], "--json"))["files"] == ["part-01"]
        assert json.loads(run_covey("task", "diff", name, "--json"))["files"] == [
            "part-01",
            "part-02",
            "part-03",
        ]
        assert "Feedback:\n  Fine." in run_covey("task", "show", step_names[0])
        assert "Wrote part-01" in worker_machine.run_command("task", "log", step_names[0]).stdout

        assert "joins the merge queue" in run_covey("task", "approve", name)
        wait_until(lambda: not list(host.path.glob("runs/*.json")))
        assert [item["name"] for item in json.loads(run_covey("report", "--json"))["unmerged"]] == [name]
        swarm.run_swarm("--resume", name, "--merge")
        report = json.loads(run_covey("report", "--json"))
        assert ([item["name"] for item in report["merged"]], report["done"]) == ([name], [])

        swarm.set_scripts(planner="echo Model not found >&2; exit 1")
        swarm.start_command(swarm.owner, "swarm", "Count to four")
        failure = wait_for_attention(observer, "failure")
        assert "Model not found" in run_covey("report").partition("Failed")[2]
        swarm.set_scripts(planner=format_plan("Add four"))
        run_covey("task", "retry", failure.name)
        assert wait_for_attention(observer, "plan").name == failure.name
        assert "Cancelled" in run_covey("task", "cancel", failure.name)
        assert run_covey("task", "list").startswith("No open tasks")


def test_step_is_not_attributed_to_a_local_seat_if_a_peer_has_the_same_label(machine, tmp_path):
    host = machine("host", **HUB_SETTINGS)
    host.run_command("up", "--hub", "--work")
    with contextlib.closing(RepositoryHarness(tmp_path, host)) as swarm, host.open_client() as observer:
        swarm.set_scripts(planner="exec sleep 60")
        peer = swarm.add_clone("desk", peer_label="host")
        host.pair_with(peer)
        swarm.start_worker(peer)
        swarm.start_command(swarm.owner, "swarm", "Count to three")
        listing = wait_for_listing(
            observer, ListWork(kinds=["step"]), lambda each: any(item.holder for item in each.items)
        )
        assert [item.holder for item in listing.items] == ["host/worker"]
