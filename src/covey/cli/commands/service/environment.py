"""Chooses the variables of the installing shell that a service keeps.

A service manager provides almost none, so agents, toolchains and their settings would not be found.
"""

import os
import re
from collections.abc import Collection, Mapping

from covey.config.redaction import Redactor
from covey.errors import CoveyError

_SESSION_VARIABLE = re.compile(
    # The shell and the terminal.
    r"_|PWD|OLDPWD|SHLVL|PS\d|LINES|COLUMNS|COLORTERM|TERM|TERM_.*|TMUX.*|STY|WINDOWID|GPG_TTY|BASH_FUNC_.*|"
    r"(ITERM|KITTY|WEZTERM|GHOSTTY|VSCODE|WT|DIRENV)_.*|(GIT|SSH)_ASKPASS|"
    # The login session. The service manager has its own values.
    r"DISPLAY|WAYLAND_DISPLAY|XAUTHORITY|DBUS_.*|XDG_(RUNTIME_DIR|SESSION_.*|SEAT|VTNR)|SECURITYSESSIONID|"
    r"SSH_(AUTH_SOCK|AGENT_PID|CLIENT|CONNECTION|TTY)|WSL_INTEROP|"
    r"INVOCATION_ID|JOURNAL_STREAM|MANAGERPID|SYSTEMD_EXEC_PID|NOTIFY_SOCKET|XPC_.*|"
    # An agent's session, and the choice of the state directory, which the unit makes.
    r"CLAUDECODE|CLAUDE_PROJECT_DIR|CLAUDE_CODE_(ENTRYPOINT|SESSION_ID|SSE_PORT)|CODEX_(SANDBOX.*|THREAD_ID)|"
    r"GEMINI_CLI|COVEY_(AGENT|CONFIG_DIR|SPACE)"
)


def select_environment(
    environment: Mapping[str, str], requested_names: Collection[str]
) -> tuple[dict[str, str], list[str]]:
    """Return the variables to keep, and the names of the secrets that were omitted.

    A secret is kept only if it is in `requested_names`, or is one of Covey's settings.
    """
    if unset_names := [name.partition("=")[0] for name in requested_names if name not in environment]:
        raise CoveyError(
            f"--env takes the name of an exported variable, and no value. That excludes {unset_names[0]}.",
            code="invalid_argument",
            hint="Export it first.",
        )
    selected = {name: environment[name] for name in requested_names}
    omitted_names = []
    for name, value in environment.items():
        if name in selected or _SESSION_VARIABLE.fullmatch(name):
            continue
        if Redactor({name: value}).get_secrets() and not name.startswith(("COVEY_", "P2PA_")):
            omitted_names.append(name)
        else:
            selected[name] = value
    if "PATH" in selected:
        selected["PATH"] = os.pathsep.join(map(_resolve_search_directory, selected["PATH"].split(os.pathsep)))
    return selected, sorted(omitted_names)


def _resolve_search_directory(directory: str) -> str:
    """Version managers such as fnm put a link on PATH that lasts only for the shell or the login."""
    is_temporary = "fnm_multishells" in directory or directory.startswith("/run/user/")
    return os.path.realpath(directory) if is_temporary else directory
