"""The log lines that say that a command is still running."""

from types import SimpleNamespace

from covey.project import check


def test_only_the_latest_report_is_logged_after_a_pause_in_polling(monkeypatch):
    now, lines = 0, []
    monkeypatch.setattr(check, "time", SimpleNamespace(monotonic=lambda: now))
    poll = check.report_progress("the agent", lines.append, lambda: False)
    for now in (29, 30, 31, 250, 251, 252):  # noqa: B007
        poll()
    assert lines == [f"the agent is still running, after {seconds} s" for seconds in (30, 240)]
