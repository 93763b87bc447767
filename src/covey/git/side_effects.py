"""Finds what an agent's own git commands did outside its worktree's files, and undoes the harmful part.

A worktree shares the branches and the stash with the user's checkout.
"""

import itertools

import msgspec

from covey.git.command import Git
from covey.git.repository import TASK_BRANCH_PREFIX, Repository

SAVED_REF_PREFIX = "refs/covey/saved/"
"""An agent's stray work is under TASK/HASH. A stash of the user's is directly under HASH."""

_MAX_REFLOG_ENTRIES = 500

ReflogEntry = tuple[str, str]
"""A commit and the message of its entry."""


class SideEffects(msgspec.Struct):
    """`stray_work` describes commits and stashes of the agent that its HEAD lacks."""

    stray_work: list[str] = []
    repairs: list[str] = []


class SideEffectMonitor:
    """Create it before an agent's turn in the worktree of `git`, and call `review_turn` afterwards."""

    def __init__(self, repository: Repository, git: Git, branch: str, target: str) -> None:
        self._repository = repository
        self._git = git
        self._branch = branch
        self._target = target
        self._head_log = self._read_reflog("HEAD")
        self._stashes = self._read_reflog("refs/stash")

    def review_turn(self) -> SideEffects:
        effects, head_log = SideEffects(), self._read_reflog("HEAD")
        stashes = self._read_reflog("refs/stash")
        for commit, message in reversed(self._stashes):
            if (commit, message) not in stashes:
                self._restore_applied_stash(commit, message, effects)
        if head_log == self._head_log:
            return effects
        # The new entries precede those that were there before.
        count = next(
            (
                index
                for index in range(len(head_log))
                if head_log[index:] == self._head_log[: len(head_log) - index]
            ),
            len(head_log),
        )
        created_commits = {commit for commit, message in head_log[:count] if message.startswith("commit")}
        self._restore_target(created_commits, effects)
        for (_, message), (previous_commit, _) in itertools.pairwise(head_log[: count + 1]):
            if message.startswith("checkout:") and previous_commit in created_commits:
                self._save_stray_commit(previous_commit, "commit", effects)
        for commit, message in stashes:
            if (commit, message) not in self._stashes and f" {self._branch}:" in message:
                self._save_stray_commit(commit, "stash", effects)
        return effects

    def _read_reflog(self, ref: str) -> list[ReflogEntry]:
        output = self._git.query(
            "log", "--walk-reflogs", f"-{_MAX_REFLOG_ENTRIES}", "--format=%H %gs", ref, "--"
        )
        return [line.partition(" ")[::2] for line in (output or "").splitlines()]

    def _save_stray_commit(self, commit: str, kind: str, effects: SideEffects) -> None:
        for ref in ("HEAD", f"refs/heads/{self._branch}"):
            if self._git.query("merge-base", "--is-ancestor", commit, ref) is not None:
                return
        ref = f"{SAVED_REF_PREFIX}{self._branch.removeprefix(TASK_BRANCH_PREFIX)}/{commit[:12]}"
        self._git.run("update-ref", ref, commit)
        effects.stray_work.append(f"{kind} {ref}")

    def _restore_target(self, created_commits: set[str], effects: SideEffects) -> None:
        """Move the target back if the agent checked it out and committed to it."""
        ref = f"refs/heads/{self._target}"
        entries = self._read_reflog(ref) if self._target and created_commits else []
        is_agents = [
            commit in created_commits and message.startswith("commit") for commit, message in entries
        ]
        if not (is_agents and is_agents[0]) or all(is_agents):
            return
        if self._git.query("symbolic-ref", "--quiet", "HEAD") == ref:
            self._git.run("update-ref", "--no-deref", "HEAD", "HEAD")
        # The user may have checked it out since.
        if self._repository.find_branch_checkout(self._target) is None:
            previous_commit = entries[is_agents.index(False)][0]
            self._git.run(
                "update-ref", "-m", "covey: undo an agent's commit", ref, previous_commit, entries[0][0]
            )
            # Otherwise the entries would mark the agent's commits as ones that the user removed.
            self._git.query("reflog", "delete", *[f"{ref}@{{1}}"] * is_agents.index(False))
            effects.repairs.append(f"the command committed to {self._target}, which was moved back")

    def _restore_applied_stash(self, commit: str, message: str, effects: SideEffects) -> None:
        """Give back a stash that the agent popped. One that the user popped has left no trace here."""
        git = self._git
        if f" {self._branch}:" in message:
            return
        patch = git.run_unchecked(
            "stash",
            "show",
            "--include-untracked",
            "--binary",
            "--no-color",
            "--no-ext-diff",
            "--src-prefix=a/",
            "--dst-prefix=b/",
            commit,
        ).stdout
        is_applied = git.run_unchecked("apply", "--reverse", "--check", stdin=patch).succeeded
        # If the change is committed already, the patch reverses although the agent never applied it.
        stashed_paths = git.list_entries("stash", "show", "--include-untracked", "--name-only", "-z", commit)
        start_commit = self._head_log[0][0] if self._head_log else "HEAD"
        changed_paths = git.list_entries("diff", "--name-only", "-z", start_commit, "--")
        changed_paths += git.list_entries("ls-files", "--others", "--exclude-standard", "-z")
        if not stashed_paths or not set(stashed_paths).issubset(changed_paths):
            return
        if is_applied:
            git.run("apply", "--reverse", stdin=patch)
            git.run("stash", "store", "-m", message, commit)
            effects.repairs.append("the command applied your stash, which was undone, and the stash restored")
        else:
            git.run("update-ref", SAVED_REF_PREFIX + commit[:12], commit)
            effects.repairs.append(
                f"the command may have applied your stash; it is kept as {SAVED_REF_PREFIX}{commit[:12]}"
            )
