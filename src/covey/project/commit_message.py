"""Builds the message of a task's commit."""

import re

from covey.git.repository import TASK_TRAILER

_MAX_SUMMARY_LENGTH = 100
_CONVENTIONAL_TYPES = (("fix", r"fix|resolve|repair|correct"), ("docs", r"document"), ("test", r"test"))


def format_commit_message(template: str, task_id: str, title: str, summary: str) -> str:
    values = {"summary": summary, "title": title, "task_id": task_id}
    text = template.format_map({name: " ".join(value.split()) for name, value in values.items()})
    return f"{text.strip()}\n\n{TASK_TRAILER}: {task_id}\n"


def extract_summary(result: str) -> str:
    """Return the first line of an agent's `result` if it can be a commit's subject, or an empty string."""
    line = result.strip().partition("\n")[0].strip("#*_ \t\r")
    is_subject = " " in line and len(line) <= _MAX_SUMMARY_LENGTH and line[0] not in '{`"' and line[-1] != ":"
    return line.removesuffix(".") if is_subject else ""


def list_message_candidates(template: str, task_id: str, title: str, summary: str) -> list[str]:
    """Return the commit message, followed by Conventional Commits variants for a hook that refuses it."""
    subject = summary or title
    description = re.sub(r"^\w+(\(.*?\))?!?: ", "", subject).removesuffix(".")
    matching_types = [name for name, verbs in _CONVENTIONAL_TYPES if re.match(verbs, description, re.I)]
    types = dict.fromkeys([*matching_types, "feat", "chore", "fix"])
    subjects = [subject, *(f"{name}: {description[:1].lower()}{description[1:]}" for name in types)]
    return list(dict.fromkeys(format_commit_message(template, task_id, title, each) for each in subjects))
