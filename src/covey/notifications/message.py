"""The text of a notification.

It names what happened, and quotes nothing that an agent printed or asked: that may hold a secret which no
pattern detects.
"""

import msgspec

_MAX_LISTED_COUNT = 5
_MAX_SUBJECT_LENGTH = 100


class Notice(msgspec.Struct, frozen=True):
    """One event, which each target receives once for its `key`."""

    key: str
    headline: str
    subject: str
    detail: str = ""
    """The command that resolves it, or a summary."""


def format_message(notices: list[Notice]) -> tuple[str, str]:
    """Return the title and the body of one notification for all of `notices`."""
    if len(notices) == 1:
        (notice,) = notices
        lines = [_format_subject(notice), _remove_control_characters(notice.detail)]
        return f"Covey: {notice.headline}", "\n".join(filter(None, lines))
    lines = [f"{notice.headline}: {_format_subject(notice)}" for notice in notices[:_MAX_LISTED_COUNT]]
    if len(notices) > _MAX_LISTED_COUNT:
        lines.append(f"And {len(notices) - _MAX_LISTED_COUNT:,} more.")
    return f"Covey: {len(notices):,} updates", "\n".join([*lines, "See `covey top` or `covey ui`."])


def _format_subject(notice: Notice) -> str:
    subject = _remove_control_characters(notice.subject)
    return subject if len(subject) <= _MAX_SUBJECT_LENGTH else subject[: _MAX_SUBJECT_LENGTH - 1] + "…"


def _remove_control_characters(text: str) -> str:
    return "".join(filter(str.isprintable, " ".join(text.split())))
