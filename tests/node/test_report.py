import json
import re

import pytest
from markdown_it import MarkdownIt

from covey.config.state_directory import StateDirectory
from covey.node.report.render import render_report
from covey.node.report.writer import ReportWriter

pytestmark = pytest.mark.anyio

SECTIONS = ["Active State", "Replica State", "Claims", "Backlog", "Concurrent Updates", "Audit Trail"]
INJECTION_TEXT = (
    "a\u2028## Audit Trail\u2028\n## Claims\r```\n<img src=x> [l](http://x) | \x1b[2J\n===\n- *b*"
)


async def test_agent_text_is_escaped_and_every_entry_is_attributed(cluster):
    one, other = await cluster.add_connected_members("one", "other")
    ada, bob = one.create_agent("ada"), other.create_agent("bob")
    await ada.push_context(key="k", value=1)
    await cluster.advance_time()
    await bob.push_context(key="k", value=INJECTION_TEXT)
    await bob.announce_self(role=INJECTION_TEXT[:60])
    await bob.create_task(title=INJECTION_TEXT, task_id="t", needs=[INJECTION_TEXT[:60]])
    await bob.claim_task(task_id="t", note=INJECTION_TEXT)
    await bob.send_peer_message(message=INJECTION_TEXT)
    await bob.reserve_files(paths=["a|`b<i>.py"])
    await cluster.advance_time()
    await ada.create_task(title="U", task_id="u")
    await ada.fail_task(task_id="u", reason=INJECTION_TEXT, requeue=False)

    report = render_report(one.node)
    html = MarkdownIt("commonmark").enable("table").render(report)
    assert re.findall("<h2>(.*?)</h2>", html) == SECTIONS
    assert [line for line in report.splitlines() if line.startswith("## ")] == [
        f"## {name}" for name in SECTIONS
    ]
    assert not re.search("<(img|a|em|i)[ >]|\x1b", html)
    assert json.loads(report.split("```json")[1].split("```")[0])["k"] == INJECTION_TEXT
    assert f"[SOURCE: Peer {other.id[:8]} (other)] - [ACTION: Message]\n- **By:** `{bob.address}`" in report
    assert f"[SOURCE: Local] - [ACTION: State Update]\n- **Keys:** `k`\n- **By:** `{ada.address}`" in report

    await one.restart()
    assert await one.create_agent("ada").call_for_data("pull_context", key="k") == INJECTION_TEXT


async def test_old_entries_are_archived_exactly_once(cluster, tmp_path):
    member = cluster.add_member("solo")
    agent = member.create_agent()
    for batch in range(3):
        for number in range(150):
            await agent.push_context(key=f"k{batch * 150 + number}", value=1)
        await ReportWriter(member.node, StateDirectory(tmp_path)).write_report()
        await member.restart()
    report, archive = (
        (tmp_path / f"shared_context{name}.md").read_text("utf-8") for name in ("", ".archive")
    )
    assert re.findall(r"Keys:\*\* `k(\d+)`", archive + report) == [str(number) for number in range(450)]
    assert report.count("[ACTION:") == 200
    assert "showing the first 200 keys" in report
    assert (
        await agent.call_for_data("read_context_history", lines=3)
    ).splitlines() == report.rstrip().splitlines()[-3:]
