"""The hub's side of a repository run, through its API. The hub never opens a bundle, so these have none."""

import secrets

import pytest

from covey.protocol.repository_runs import get_bundle_name

BASE, OLDER = "b" * 40, "a" * 40
PLAN = [{"title": "Only part"}]


class Team:
    """An owner, and the workers in clones of one repository."""

    def __init__(self, hub_server):
        self.hub_server, self.owner, self.fingerprint = (
            hub_server,
            hub_server.create_user(),
            secrets.token_hex(6),
        )

    def add_worker(self, agent="claude", commit=BASE, owner=None):
        clone = {"project": [secrets.token_hex(6), self.fingerprint], "commits": [commit], "agent": agent}
        return self.hub_server.create_worker(owner or self.owner, max_load=5, clone=clone)

    def submit_goal(self, **fields):
        repository = {"project": ["own-clone", self.fingerprint], "base": BASE}
        return self.owner.submit_goal(repository=repository, **fields)


@pytest.fixture
def team(hub_server):
    return Team(hub_server)


def build_outcome(task_id, commit, *, passed=True):
    git = {"commit": commit, "base": BASE, "check": {"passed": passed, "command": "make test"}}
    bundle = {"filename": get_bundle_name(task_id, commit), "content": commit}
    return {"task_id": task_id, "result": "Done", "git": git, "attachments": [bundle]}


def submit_commit(worker, task_id, commit, **options):
    task = worker.claim_task(task_id)
    worker.post("/a2a/task/complete", **build_outcome(task_id, commit, **options))
    return task


def test_only_the_owners_clones_that_can_obtain_the_base_see_a_step(team):
    hub_server = team.hub_server
    outdated, stranger = team.add_worker(commit=OLDER), team.add_worker(owner=hub_server.create_user())
    others = [stranger, team.add_worker(owner=hub_server.admin), hub_server.create_worker(team.owner)]
    run = team.submit_goal(subtasks=PLAN)
    for worker in (outdated, *others):
        assert worker.post_expecting_error("/a2a/task/claim", task_id=f"{run}-part-01") == (
            403,
            "not_eligible",
        )
    assert stranger.request("GET", f"/a2a/task/{run}").status_code == 404
    clones = team.owner.post("/a2a/repository/clones", project=[team.fingerprint])["clones"]
    assert [clone["commits"] for clone in clones] == [[OLDER]]

    upload = {"sources": {OLDER: "base"}, "attachments": [{"filename": "base", "content": "Commits"}]}
    assert outdated.post_expecting_error(f"/a2a/task/{run}/base", **upload) == (403, "not_owner")
    team.owner.post(f"/a2a/task/{run}/base", **upload)
    assert [file["filename"] for file in outdated.claim_task(f"{run}-part-01")["files"]] == ["base"]


def test_builder_needs_a_commit_with_its_bundle_and_another_vendor_reviews_it(team):
    author, same_vendor, other_vendor = map(team.add_worker, ("claude", "claude", "codex"))
    run = team.submit_goal(subtasks=PLAN)
    author.claim_task(part := f"{run}-part-01")
    outcome = build_outcome(part, "c" * 40)
    for change in ({"git": None}, {"attachments": []}, build_outcome(part, "--output=file")):
        assert author.post_expecting_error("/a2a/task/complete", **outcome | change)[0] == 400
    author.post("/a2a/task/complete", **outcome)

    review = f"{run}-review-part-01"
    assert same_vendor.post_expecting_error("/a2a/task/claim", task_id=review) == (403, "not_eligible")
    step = other_vendor.claim_task(review)["repository"]
    assert (step["action"], [each["git"]["commit"] for each in step["inputs"]]) == ("read", ["c" * 40])
    assert (
        other_vendor.post_expecting_error("/a2a/task/complete", **build_outcome(review, "d" * 40))[0] == 400
    )


def test_winner_that_is_sent_back_is_changed_from_its_commit_and_judged_again(team):
    first, second = team.add_worker("claude"), team.add_worker("codex")
    run = team.submit_goal(strategy="diverge")
    keys = {worker: worker.list_open_tasks()[-1]["task_id"] for worker in (first, second)}
    submit_commit(first, keys[first], "1" * 40)
    submit_commit(second, keys[second], "2" * 40)

    def judge_candidates(judge, scores):
        rows = [{"task_id": task_id, "score": score, "feedback": ""} for task_id, score in scores.items()]
        judge.solve_task(f"{run}-merge", {"scores": rows, "answer": "It won"})
        return team.owner.get_run(run)["commit"]

    assert judge_candidates(first, {keys[first]: 75, keys[second]: 90})["git"]["commit"] == "2" * 40
    team.owner.post(f"/bounty/{run}/reject", feedback="Add a test")
    task = submit_commit(first, keys[second], "3" * 40)
    assert (task["repository"]["earlier"]["git"]["commit"], "Add a test" in task["body"]) == ("2" * 40, True)
    assert judge_candidates(second, {keys[second]: 95})["git"]["commit"] == "3" * 40


def test_run_fails_if_no_candidate_passes_the_check(team):
    workers = [team.add_worker(), team.add_worker()]
    run = team.submit_goal(strategy="diverge")
    for worker in workers:
        submit_commit(worker, worker.list_open_tasks()[-1]["task_id"], "1" * 40, passed=False)
    assert team.owner.get_run(run)["failure"] == "No candidate passed the check."
