"""Quotes the arguments of a Windows batch file, such as the `codex.cmd` that npm installs.

cmd.exe parses them before the program does. With the usual quoting it would run whatever follows an `&`,
and expand `%NAME%`.
"""

import errno
import re
from collections.abc import Sequence

# An empty substring of a variable that always exists. After a `%`, it keeps a name from being expanded.
_EMPTY_EXPANSION = "%cd:~,%"


def is_batch_file(program: str) -> bool:
    return program.lower().rstrip(". ").endswith((".cmd", ".bat"))


def build_batch_command_line(command: Sequence[str]) -> str:
    """Return the command line that passes the arguments in `command` unchanged to its batch file."""
    if any("\n" in word or "\r" in word for word in command):
        raise OSError(errno.EINVAL, "A batch file cannot take an argument with a line break", command[0])
    return f'cmd.exe /d /e:on /v:off /s /c "{" ".join(map(_quote_word, command))}"'


def _quote_word(word: str) -> str:
    if re.fullmatch(r"[\w./:@+-]+", word, re.ASCII):
        return word
    # The C runtime reads backslashes before a quote as escapes. A doubled quote keeps cmd.exe in the string.
    escaped = re.sub(r'(\\+)(?="|\Z)', r"\1\1", word).replace('"', '""')
    return '"' + escaped.replace("%", f"%{_EMPTY_EXPANSION}") + '"'
