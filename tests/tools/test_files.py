import asyncio

import pytest

from tests.support.repositories import create_repository, run_git
from tests.support.tool_client import ToolError

pytestmark = pytest.mark.anyio


async def try_reserve(agent, *paths):
    try:
        await agent.reserve_files(paths=list(paths))
    except ToolError as error:
        assert "reserved by" in str(error)  # noqa: PT017
        return False
    return True


@pytest.mark.parametrize(
    ("reserved_path", "requested_path", "expect_conflict"),
    [
        ("src/a.py", "./src//a.py", True),
        ("src/a.py", "SRC\\A.py", True),
        ("src/a.py", "src/b.py", False),
        ("src", "src/deep/a.py", True),
        ("src/", "src2/a.py", False),
        ("src/a.py", ".", True),
        ("src/*.py", "src/a.*", True),
        ("src/*.py", "src/**/*.ts", False),
        ("src/a.py", "**/*.ts", False),
        ("**/test_*.py", "src/auth/", True),
        ("src/{a,b}.py", "src/b.py", True),
        ("app/[id]/page.tsx", "app/i/page.tsx", False),
    ],
)
async def test_overlapping_paths_conflict(team, reserved_path, requested_path, expect_conflict):
    ada, bob = team
    await ada.reserve_files(paths=[reserved_path])
    assert await try_reserve(bob, requested_path) is not expect_conflict


async def test_conflict_error_names_holder_and_note_and_reserves_nothing(cluster, team):
    ada, bob = team
    await ada.reserve_files(paths=["src/auth", "README.md"], note="splitting tokens")
    with pytest.raises(ToolError, match=f'reserved by {ada.address}. Their note: "splitting tokens"'):
        await bob.reserve_files(paths=["free.py", "src/auth/token.py"])
    assert await try_reserve(ada, "free.py")

    assert "still hold" in await ada.release_files(paths=["src"])
    await cluster.advance_time()
    assert await try_reserve(bob, "src/auth/token.py")
    assert not await try_reserve(bob, "README.md")
    with pytest.raises(ToolError, match="not reserved"):
        await bob.release_files(paths=["README.md"])


async def test_exactly_one_concurrent_overlapping_reservation_succeeds(cluster):
    agents = [member.create_agent() for member in await cluster.add_connected_members("a", "b", "c")]
    for number in range(20):
        patterns = [f"d{number}/", f"d{number}/*.py", f"d{number}/a.py"]
        assert sum(await asyncio.gather(*map(try_reserve, agents, patterns, strict=True))) == 1


async def test_reservation_expires_after_agent_detaches(cluster, team):
    ada, bob = team
    await ada.reserve_files(paths=["a.py"])
    await cluster.advance_time(20 * 60)
    assert not await try_reserve(bob, "a.py")
    ada.detach_seat()
    await cluster.advance_time(125)
    assert await try_reserve(bob, "a.py")


async def test_later_reservation_is_revoked_with_notice_after_partition_heals(cluster, team):
    ada, bob = team
    await cluster.disconnect(ada.member, bob.member)
    assert "Unconfirmed" in await ada.reserve_files(paths=["src/"])
    await cluster.advance_time()
    await bob.reserve_files(paths=["src/a.py"])
    await cluster.connect(ada.member, bob.member)
    await cluster.advance_time(3)
    assert [(notice["kind"], notice["keys"]) for notice in await bob.read_messages()] == [
        ("files_conflict", ["src/a.py"])
    ]
    assert [reservation["seat"] for reservation in (await bob.list_claims())["files"]] == ["ada"]


async def test_task_files_are_reserved_for_duration_of_lease(cluster, team):
    ada, bob = team
    for task_id, files in {"first": ["src/"], "second": ["src/a.py"], "third": ["docs/"]}.items():
        await ada.create_task(title=task_id, task_id=task_id, files=files)
    await ada.next_task()
    assert not await try_reserve(bob, "src/b.py")
    assert (await bob.next_task())["taskId"] == "third"
    assert "1 waiting for reserved files" in await bob.next_task()
    with pytest.raises(ToolError, match='for task "first"'):
        await bob.claim_task(task_id="second")
    waiting = asyncio.create_task(bob.next_task(wait_seconds=30))
    await ada.complete_task(task_id="first")
    assert (await waiting)["taskId"] == "second"


async def test_tasks_with_same_files_cannot_be_leased_concurrently(cluster, team):
    ada, bob = team
    for seat in ("ada", "bob"):
        await ada.create_task(title=seat, files=["shared.py"], assignee=seat)
    await cluster.advance_time()
    outcomes = await asyncio.gather(ada.next_task(), bob.next_task())
    assert sorted(isinstance(outcome, dict) for outcome in outcomes) == [False, True]


async def test_reservations_span_worktrees_but_not_repositories(cluster, tmp_path):
    main, unrelated = (
        create_repository(tmp_path / "main", {"src/a.py": ""}),
        create_repository(tmp_path / "unrelated"),
    )
    run_git(main, "worktree", "add", nested := main / ".trees" / "feature")
    member = cluster.add_member("solo")
    await member.create_agent("ada", nested / "src").reserve_files(paths=[str(nested / "src" / "a.py")])
    assert not await try_reserve(member.create_agent("bob", main), "src/a.py")
    assert await try_reserve(member.create_agent("cy", unrelated), "src/a.py")
    with pytest.raises(ToolError, match="outside"):
        await member.create_agent("di", main).reserve_files(paths=[str(unrelated / "README.md")])
