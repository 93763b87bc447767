"""Paired machines, each with its own clone of one repository, and with no git remote."""

import contextlib

import pytest

from tests.support.machines import Machine
from tests.support.projects import CHECK, ProjectHarness
from tests.support.waiting import wait_until


class Team:
    """The first machine creates the repository. All share one scratch directory for their scripts."""

    def __init__(self, root):
        self.root = root
        self.members = []

    def add_member(self, label, machine=None, *, initialize=True):
        origin = self.members[0] if self.members else None
        member = ProjectHarness(self.root, origin=origin, machine=machine or Machine(self.root, label))
        self.members.append(member)
        if initialize:
            member.run_covey("init", "--yes", "--check", CHECK)
            if not origin:
                member.commit_files({})
        return member

    def connect_members(self):
        first, *others = self.members
        for index, member in enumerate(others):
            for other in (first, *others[:index]):
                other.machine.pair_with(member.machine)
        for member in self.members:
            member.machine.start_node()
        for member in self.members:
            member.machine.wait_for_peers(len(others))

    def close(self):
        for member in self.members:
            member.close()


def wait_for_task(member, task_id, condition=lambda task: task.status == "done"):
    """Return the task once the node of `member` has it, in a state that meets `condition`."""

    def find_task():
        tasks = (task for task in member.planner.tasks(status="all") if task.task_id == task_id)
        return next((task for task in tasks if condition(task)), None)

    wait_until(find_task)
    return member.get_task(task_id)


def has_commit(member, commit):
    return commit in member.run_git("for-each-ref", "refs/covey/commits/")


@pytest.fixture
def team(tmp_path):
    with contextlib.closing(Team(tmp_path)) as created:
        yield created
