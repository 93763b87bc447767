"""Importing a module registers its pages and actions."""

from covey.daemon.ui.pages import (
    agents,
    attention,
    board,
    drafts,
    hub_link,
    merges,
    operations,
    plans,
    sidebar,
    task,
    task_commits,
    transcripts,
    usage,
)

__all__ = [
    "agents",
    "attention",
    "board",
    "drafts",
    "hub_link",
    "merges",
    "operations",
    "plans",
    "sidebar",
    "task",
    "task_commits",
    "transcripts",
    "usage",
]
