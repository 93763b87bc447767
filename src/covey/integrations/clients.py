"""The clients that `covey connect` supports, with their config paths and hooks."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from covey.client.hook_adapters import HOOK_ADAPTERS
from covey.system.app_paths import find_app_config_file, get_app_config_directory

_HOOK_TIMEOUT_SECONDS = 10
_IDLE_HOOK_TIMEOUT_SECONDS = 7 * 24 * 3600


class ConfigPaths(NamedTuple):
    """The files in which a client lists its MCP servers and its hooks."""

    servers: Path
    hooks: Path | None = None


class HookSpec(NamedTuple):
    """A hook to install: the client's name for the event, Covey's name for it, and extra handler fields."""

    client_event: str
    hook_event: str
    options: Mapping[str, object] = {}


class ClientSpec(NamedTuple):
    """The config locations and config format of one MCP client."""

    name: str
    title: str
    get_user_paths: Callable[[], ConfigPaths]
    project_paths: ConfigPaths | None
    next_step: str
    servers_key: str = "mcpServers"
    server_options: Mapping[str, object] = {}
    server_env: Mapping[str, str] = {}
    hooks: tuple[HookSpec, ...] = ()
    groups_hooks: bool = True
    """Each hook sits in a group that holds its matcher."""
    hook_timeout: int = _HOOK_TIMEOUT_SECONDS
    hook_file_version: int | None = None
    prefers_bash: bool = False
    """On Windows it runs hooks in Git Bash if that is installed, and otherwise in PowerShell."""

    def build_edit_matcher(self) -> str:
        """Return the regular expression for the tools that the edit hook runs on."""
        adapter = HOOK_ADAPTERS[self.name]
        return "^(" + "|".join(adapter.edit_tools + adapter.subagent_tools) + ")$"


def _get_env_directory(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default).expanduser()


def _get_claude_code_paths() -> ConfigPaths:
    return ConfigPaths(
        _get_env_directory("CLAUDE_CONFIG_DIR", Path.home()) / ".claude.json",
        _get_env_directory("CLAUDE_CONFIG_DIR", Path.home() / ".claude") / "settings.json",
    )


def _join_config_paths(directory: Path, servers: str, hooks: str) -> ConfigPaths:
    return ConfigPaths(directory / servers, directory / hooks)


_TURN_HOOKS = HookSpec("PreToolUse", "edit"), HookSpec("PostToolUse", "tool"), HookSpec("Stop", "stop")

_CLIENT_SPECS = (
    ClientSpec(
        name="claude-code",
        title="Claude Code",
        get_user_paths=_get_claude_code_paths,
        project_paths=ConfigPaths(Path(".mcp.json"), Path(".claude/settings.local.json")),
        next_step="Start a new session; /mcp lists covey.",
        server_options={"type": "stdio"},
        hooks=(
            HookSpec("UserPromptSubmit", "prompt"),
            *_TURN_HOOKS,
            HookSpec("PostToolUseFailure", "tool"),
            HookSpec(
                "Stop", "idle", {"async": True, "asyncRewake": True, "timeout": _IDLE_HOOK_TIMEOUT_SECONDS}
            ),
            HookSpec("PermissionRequest", "wait"),
            HookSpec("Notification", "wait"),
        ),
        prefers_bash=True,
    ),
    ClientSpec(
        name="codex",
        title="Codex",
        get_user_paths=lambda: _join_config_paths(
            _get_env_directory("CODEX_HOME", Path.home() / ".codex"), "config.toml", "hooks.json"
        ),
        project_paths=_join_config_paths(Path(".codex"), "config.toml", "hooks.json"),
        next_step="Start a new session and trust Covey's hooks under /hooks: Codex skips them until you do.",
        servers_key="mcp_servers",
        # Codex passes only listed variables to servers, and a worker's child process needs these.
        server_options={"env_vars": ["COVEY_AGENT", "COVEY_WORKER", "COVEY_CONFIG_DIR", "COVEY_SPACE"]},
        hooks=(
            HookSpec("UserPromptSubmit", "prompt"),
            *_TURN_HOOKS,
            HookSpec("PermissionRequest", "wait"),
            HookSpec("Interrupt", "wait", {"timeout": 3}),
        ),
    ),
    ClientSpec(
        name="gemini",
        title="Gemini CLI",
        get_user_paths=lambda: _join_config_paths(
            _get_env_directory("GEMINI_CLI_HOME", Path.home()) / ".gemini", "settings.json", "settings.json"
        ),
        project_paths=_join_config_paths(Path(".gemini"), "settings.json", "settings.json"),
        next_step="Start a new session in a folder that you trust; /mcp lists covey.",
        hooks=(
            HookSpec("BeforeAgent", "prompt", {"name": "covey-prompt"}),
            HookSpec("BeforeTool", "edit", {"name": "covey-edit"}),
            HookSpec("AfterTool", "tool", {"name": "covey-tool"}),
            HookSpec("AfterAgent", "stop", {"name": "covey-stop"}),
            HookSpec("Notification", "wait", {"name": "covey-wait"}),
        ),
        hook_timeout=_HOOK_TIMEOUT_SECONDS * 1000,
    ),
    ClientSpec(
        name="cursor",
        title="Cursor",
        get_user_paths=lambda: _join_config_paths(Path.home() / ".cursor", "mcp.json", "hooks.json"),
        project_paths=_join_config_paths(Path(".cursor"), "mcp.json", "hooks.json"),
        next_step="Restart Cursor, and switch covey on in its MCP settings.",
        server_options={"type": "stdio"},
        # Cursor does not start servers in the workspace. The MCP proxy reads its directory from this
        # variable.
        server_env={"CLAUDE_PROJECT_DIR": "${workspaceFolder}"},
        hooks=(HookSpec("preToolUse", "edit"), HookSpec("postToolUse", "tool"), HookSpec("stop", "stop")),
        groups_hooks=False,
        hook_file_version=1,
    ),
    ClientSpec(
        name="vscode",
        title="VS Code",
        get_user_paths=lambda: ConfigPaths(
            get_app_config_directory() / "Code/User/mcp.json", Path.home() / ".copilot/hooks/covey.json"
        ),
        project_paths=ConfigPaths(Path(".vscode/mcp.json"), Path(".github/hooks/covey.json")),
        next_step='Start covey under "MCP: List Servers".',
        servers_key="servers",
        # It refuses to start a server that names ${workspaceFolder} in a window with no folder, so the node
        # asks for its MCP roots instead.
        server_options={"type": "stdio"},
        hooks=_TURN_HOOKS,
        groups_hooks=False,
    ),
    ClientSpec(
        name="claude-desktop",
        title="Claude Desktop",
        get_user_paths=lambda: ConfigPaths(
            find_app_config_file("Claude/claude_desktop_config.json", "Claude_*")
        ),
        project_paths=None,
        next_step="Quit it and open it again. It has no hooks, so it sees mail only when it calls a tool.",
    ),
)

CLIENTS = {program.name: program for program in _CLIENT_SPECS}
CLIENT_ALIASES = {"claude": "claude-code", "gemini-cli": "gemini", "vs-code": "vscode", "code": "vscode"}
