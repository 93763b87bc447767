"""The usage page's totals and chart."""

import datetime

import pytest
from playwright.sync_api import expect

from covey.operations.usage import RecordUsage
from covey.protocol.usage import AttemptRecord, Usage


def test_totals_follow_each_report_and_unknown_cost_is_not_zero(project, user):
    def record_usage(task_id, agent, usage, age_days=0):
        day = str(datetime.date.today() - datetime.timedelta(age_days))
        record = AttemptRecord(started_at=0, agent=agent, days={day: usage})
        client.call(RecordUsage(task_id=task_id, attempt_id="0" * 16, record=record))

    with project.machine.open_client("builder", attach=True, is_worker=True) as client:
        # More tasks than the index loads in one batch.
        for number in range(250):
            record_usage(f"t{number}", "codex", Usage(3, 1, has_unreported_cost=True), age_days=10)
        user.open_path("/usage")
        user.expect_text("Tokens by day")
        expect(user.locate_element("#by-agent td")).to_have_text(["750", "250", "1,000", "unknown"])

        record_usage("a", "claude", Usage(10, 10, 0.5))
        record_usage("b", "claude", Usage(10, 10, 3), age_days=1)
        user.expect_text("$3.50+", ".stats")
        record_usage("a", "claude", Usage(20, 20, 1))
        user.expect_text("$4.00+", ".stats")
    expect(user.locate_element("#by-task tbody th")).to_have_text(["b", "a"])
    heights = [bar.bounding_box()["height"] for bar in user.locate_element("#chart rect").all()]
    assert heights == pytest.approx([220, 220 / 3], abs=2)
    user.click_control("7 days", "link")
    expect(user.locate_element(".stats dd")).to_have_text(["$4.00", "$1.00", "30", "30"])
