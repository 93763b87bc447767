"""Five agents on two nodes refactor a real repository in worktrees, changing the plan as they go."""

import asyncio
import contextlib
import re
import subprocess
import sys

import pytest

from tests.support.repositories import commit_files, create_repository, run_git
from tests.support.tool_client import ToolError

pytestmark = pytest.mark.anyio

FUNCTIONS = {
    "tokens": "def tokens(text):\n    return text.split()\n",
    "total": "def total(prices):\n    return sum(prices)\n",
    "tax": "def tax(amount):\n    return amount // 10\n",
    "receipt": "def receipt(amount):\n    return f'Due: {amount}'\n",
}
CHECK = """\
import pathlib
from shop import receipt, tax, tokens, total

amount = total(map(int, tokens("40 60")))
assert receipt(amount + tax(amount)) == "Due: 110"
assert not pathlib.Path("shop.py").exists() and pathlib.Path("NOTES.md").read_text() == "Short."
"""
AUDIT = "".join(f"call site {number}\n" for number in range(7000))


class Worker:
    """A scripted agent in its own worktree."""

    def __init__(self, tools, tree):
        self.tools, self.tree = tools, tree

    async def lease_task(self, task_id):
        task = await self.tools.next_task(wait_seconds=30)
        assert task["taskId"] == task_id, task
        for dependency in task.get("dependencies", []):
            if dependency.get("commitMissing"):
                run_git(self.tree, "merge", "--no-edit", dependency["commit"])
        return task

    async def commit_and_complete(self, task_id, files, result="ok"):
        commit_files(self.tree, files, task_id)
        return await self.tools.complete_task(task_id=task_id, result=result)

    async def run_task(self, task_id, files, result="ok"):
        await self.lease_task(task_id)
        return await self.commit_and_complete(task_id, files, result)


def get_module_files(name):
    return {f"shop/{name}.py": FUNCTIONS[name]}


async def test_five_agents_complete_twelve_task_refactor(machine, tmp_path):
    repository = create_repository(
        tmp_path / "shop", {"shop.py": "\n\n".join(FUNCTIONS.values()), "check.py": CHECK}
    )
    laptop, desktop = machine("laptop"), machine("desktop")
    laptop.pair_with(desktop)
    async with contextlib.AsyncExitStack() as stack:

        async def add_worker(node, name):
            run_git(repository, "worktree", "add", "-b", name, tree := tmp_path / f"tree-{name}")
            tools = await stack.enter_async_context(node.connect_agent(name, tree))
            await tools.announce_self(role="dev", capabilities=[name])
            return Worker(tools, tree)

        ann, ben = await add_worker(laptop, "ann"), await add_worker(laptop, "ben")
        cat, dan = await add_worker(desktop, "cat"), await add_worker(desktop, "dan")
        run_git(repository, "worktree", "add", "-b", "lead", lead_tree := tmp_path / "tree-lead")

        async with laptop.connect_agent("lead", lead_tree) as lead:
            await lead.announce_self(role="planner")
            await lead.wait_for_event("presence", address=(await dan.tools.sync_health())["address"])
            plan = {
                "audit": {"assignee": "ann"},
                "tokens": {"deps": ["audit"], "files": ["shop/tokens.py"], "needs": ["cat"]},
                "money": {"deps": ["audit"], "needs": ["ben"]},
                "receipt": {"deps": ["audit"], "files": ["shop/receipt.py"], "assignee": "dan"},
                "package": {"deps": ["tokens", "money", "reciept"], "needs": ["ann"]},
                "notes": {"needs": ["dan"], "priority": 1},
                "logo": {"needs": ["ben"], "priority": 0},
                "poster": {"deps": ["logo"]},
                "release": {"deps": ["package", "notes"], "assignee": "lead"},
            }
            replies = [
                await lead.create_task(title=name.title(), task_id=name, **options)
                for name, options in plan.items()
            ]
            assert 'did you mean "receipt"' in replies[4]
            await lead.update_task(task_id="package", deps=["tokens", "money", "receipt"])
            with pytest.raises(ToolError, match="cycle"):
                await lead.update_task(task_id="audit", deps=["release"])
            with pytest.raises(ToolError, match="still waits"):
                await lead.complete_task(task_id="release")

            async with desktop.connect_agent(
                "outsider", create_repository(tmp_path / "unrelated")
            ) as outsider:
                await outsider.wait_for_event("task_updated")
                assert "3 belonging elsewhere" in await outsider.next_task()

            # A task that is no longer needed is cancelled while it is leased.
            await ben.lease_task("logo")
            assert "strands poster" in await lead.fail_task(
                task_id="logo", reason="out of scope", outcome="cancelled"
            )
            assert "cancelled" in (await ben.tools.wait_for_event("task_notice"))["text"]

            await dan.run_task("notes", {"NOTES.md": "Far too long. " * 50}, result="long notes")
            await lead.wait_for_event("task_done", taskId="notes")
            await lead.create_task(
                title="Redo notes", task_id="notes-2", replaces="notes", detail="Make it short"
            )
            redo = await dan.lease_task("notes-2")
            assert (redo["detail"], redo["replaces"]["result"]) == ("Make it short", "long notes")
            await dan.commit_and_complete("notes-2", {"NOTES.md": "Short."})

            # A 100 KB result replicates intact to the other node, and wakes an agent that waits there.
            waiting = asyncio.create_task(cat.lease_task("tokens"))
            await ann.run_task("audit", {}, result=AUDIT)
            assert AUDIT.startswith((await waiting)["dependencies"][0]["result"])
            received_text, notice = "", 'cursor="result:0"'
            while cursor := re.search(r'cursor="(.+?)"', notice):
                notice, _, page = (
                    await cat.tools.call_tool("list_tasks", task_id="audit", cursor=cursor[1])
                ).partition("\n\n")
                received_text += page
            assert received_text == AUDIT

            with pytest.raises(ToolError, match=r'/cat for task "tokens"'):
                await ann.tools.reserve_files(paths=["shop/*.py"])
            await cat.commit_and_complete("tokens", get_module_files("tokens"))

            # One task is split by its holder, and another is reassigned with a progress note.
            await ben.lease_task("money")
            for part in ("total", "tax"):
                await ben.tools.create_task(
                    title=part, task_id=part, replaces="money", files=[f"shop/{part}.py"]
                )
            await dan.lease_task("receipt")
            await dan.tools.update_task(task_id="receipt", progress="keep the 'Due:' prefix")
            await lead.update_task(task_id="receipt", assignee="cat", detail="Dan is off")
            assert (await cat.lease_task("receipt"))["progress"] == "keep the 'Due:' prefix"
            await cat.commit_and_complete("receipt", get_module_files("receipt"))
            await lead.update_task(task_id="tax", paused=True)

        # Work continues while the planner is offline.
        await ann.tools.reserve_files(paths=["shop/total.py"], note="checking a rounding fault")
        assert "1 waiting for reserved files" in await ben.tools.next_task()
        await ann.tools.release_files()
        await ben.run_task("total", get_module_files("total"))
        corr = (await ben.tools.ask_peer(node_id="lead", question="May I start on tax?"))["corr"]

        async with laptop.connect_agent("lead", lead_tree) as lead:
            briefing = await lead.announce_self(role="planner")
            assert len(briefing.encode()) < 2000
            for expected_text in (
                corr,
                "total: done by ben",
                "tax: paused",
                "poster: waits on logo",
                "release",
            ):
                assert expected_text in briefing
            await lead.update_task(task_id="tax", paused=False)
            await lead.reply_to_peer(to="ben", corr=corr, answer="Yes")
            await ben.run_task("tax", get_module_files("tax"))

            package = await ann.lease_task("package")
            assert {dep["taskId"] for dep in package["dependencies"]} == {"tokens", "total", "tax", "receipt"}
            (ann.tree / "shop.py").unlink()
            await ann.commit_and_complete(
                "package", {"shop/__init__.py": "".join(f"from .{n} import {n}\n" for n in FUNCTIONS)}
            )

            await Worker(lead, lead_tree).run_task("release", {})
            assert (await lead.get_task("tokens"))["completedBy"].endswith("/cat")
            counts = (await lead.list_tasks())["counts"]
            assert (counts["done"], counts["cancelled"], counts["open"]) == (9, 2, 1)

    run_git(repository, "merge", "--ff-only", "lead")
    await asyncio.to_thread(subprocess.run, [sys.executable, "check.py"], cwd=repository, check=True)
