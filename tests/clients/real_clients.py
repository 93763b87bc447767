"""The vendors' command-line clients, each with a temporary home and a scripted model."""

import json
import os
import re
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.clients.scripted_model import ToolCall
from tests.support.programs import COVEY_EXECUTABLE, require_program


class RealClient:
    """Base class that installs Covey into a vendor's client and runs the client."""

    name = program = ""
    paste_delay_seconds = 0
    """For this long after a paste, the client takes Enter as a part of it."""

    def __init__(self, home, working_directory, machine):
        install_directory = os.environ.get("AGENT_CLIENTS_DIR")
        if not install_directory:
            pytest.skip("set AGENT_CLIENTS_DIR to run the vendors' clients: see docs/internals/testing.md")
        if any(
            interface.isup and "loopback" not in interface.flags
            for interface in psutil.net_if_stats().values()
        ):
            pytest.fail(
                "these clients contact their vendors, so run them with only loopback, as bin/test does"
            )
        self.command = require_program(self.program, Path(install_directory) / "node_modules/.bin")
        self.home = home
        self.working_directory = working_directory
        node_js = Path(require_program("node")).parent
        self.env = {"HOME": str(home), "PATH": f"{node_js}{os.pathsep}{os.defpath}"}
        self._machine = machine
        home.mkdir()

    def connect(self, *options):
        env = self.env | {"COVEY_CONFIG_DIR": str(self._machine.path)}
        subprocess.run(
            [COVEY_EXECUTABLE, "connect", self.name, *options],
            env=env,
            cwd=self.working_directory,
            check=True,
        )

    def run(self, arguments):
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 100}
        result = subprocess.run(
            [self.command, *arguments], env=self.env, cwd=self.working_directory, **options
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout + result.stderr

    def build_guarded_call(self, command):
        """Return a shell call for which the client, started with `asking`, asks for permission."""
        return self.build_shell_call(command)

    def get_offered_tools(self, request):
        return set(re.findall(r'"name": "(?:mcp_+covey_+)?(\w+)"', json.dumps(request["tools"])))

    def stop_background_programs(self):
        """Terminate the daemon that Codex installs in its home directory and leaves running."""
        for process in psutil.process_iter(["exe"]):
            if Path(process.info["exe"] or "").is_relative_to(self.home):
                process.terminate()

    def write_home_file(self, name, text):
        (self.home / name).parent.mkdir(exist_ok=True)
        (self.home / name).write_text(text)


class ClaudeCode(RealClient):
    name, program = "claude-code", "claude"
    headless = ("-p", "Work.", "--allowedTools", "mcp__covey,Write")
    interactive = ("--allowedTools", "mcp__covey,Write")
    asking = ("--permission-mode", "default", *interactive)
    ready_text, approval_text = "Claude Code", "1. Yes"

    def configure_model(self, model):
        self.env |= {"ANTHROPIC_BASE_URL": model.url, "ANTHROPIC_API_KEY": "dummy"}
        # Otherwise the model must search for a tool before it calls it.
        self.env["ENABLE_TOOL_SEARCH"] = "false"
        settings = {"hasCompletedOnboarding": True, "customApiKeyResponses": {"approved": ["dummy"]}}
        settings["projects"] = {str(self.working_directory): {"hasTrustDialogAccepted": True}}
        self.write_home_file(".claude.json", json.dumps(settings, indent=2))

    def build_write_call(self, name):
        return ToolCall("Write", {"file_path": str(self.working_directory / name), "content": "x\n"})

    def build_shell_call(self, command):
        return ToolCall("Bash", {"command": command})

    def build_failing_call(self):
        return ToolCall("Read", {"file_path": str(self.working_directory / "missing.py")})

    def build_subagent_call(self):
        return ToolCall("Agent", {"description": "Help", "prompt": "Help.", "run_in_background": False})


class Codex(RealClient):
    name = program = "codex"
    model = "scripted"
    # The flag replaces a user's approval of the hooks under /hooks.
    headless = ("exec", "--dangerously-bypass-hook-trust", "--sandbox", "workspace-write", "Work.")
    interactive = asking = ()
    ready_text, approval_text = "Ask Codex", "1. Yes"

    def configure_model(self, model):
        self.write_home_file(
            ".codex/config.toml",
            f'model = "{self.model}"\nmodel_provider = "scripted"\n\n'
            f'[model_providers.scripted]\nname = "Scripted"\nbase_url = "{model.url}/v1"\n\n'
            f'[projects."{self.working_directory}"]\ntrust_level = "trusted"\n',
        )

    def connect(self, *options):
        super().connect(*options)
        settings = (self.working_directory if options else self.home) / ".codex/config.toml"
        heading = "[mcp_servers.covey]\n"
        # Codex waits 1 s for a server that is not required, which a test on a busy machine may exceed.
        unattended = 'default_tools_approval_mode = "approve"\nrequired = true\n'
        settings.write_text(settings.read_text().replace(heading, heading + unattended))

    def build_write_call(self, name):
        return ToolCall("exec_command", {"cmd": f"apply_patch <<'EOF'\n{_build_add_file_patch(name)}\nEOF"})

    def build_shell_call(self, command):
        return ToolCall("exec_command", {"cmd": command})

    def build_guarded_call(self, command):
        escalation = {"sandbox_permissions": "require_escalated", "justification": "It is needed."}
        return ToolCall("exec_command", {"cmd": command, "yield_time_ms": 30_000, **escalation})

    def build_failing_call(self):
        return ToolCall("exec_command", {"cmd": "false"})


class CodexCodeMode(Codex):
    model = "gpt-6.2-sol"

    def build_write_call(self, name):
        return ToolCall("apply_patch", _build_add_file_patch(name))

    def get_offered_tools(self, request):
        return set(re.findall(r"mcp__covey__(\w+)", str(request["input"])))


class Gemini(RealClient):
    name = program = "gemini"
    headless = ("--yolo", "--model", "gemini-2.5-pro", "--prompt", "Work.")
    asking = ("--model", "gemini-2.5-pro", "--allowed-tools", "mcp_covey_list_agents")
    ready_text, approval_text = "Type your message", "Allow once"
    paste_delay_seconds = 1

    def configure_model(self, model):
        self.env |= {"GOOGLE_GEMINI_BASE_URL": model.url, "GEMINI_API_KEY": "dummy"}
        self.write_home_file(
            ".gemini/trustedFolders.json", json.dumps({str(self.working_directory): "TRUST_FOLDER"})
        )
        auth_settings = json.dumps({"security": {"auth": {"selectedType": "gemini-api-key"}}}, indent=2)
        self.write_home_file(".gemini/settings.json", f"// Gemini CLI allows comments.\n{auth_settings}\n")

    def build_write_call(self, name):
        return ToolCall("write_file", {"file_path": name, "content": "x\n"})

    def build_shell_call(self, command):
        return ToolCall("run_shell_command", {"command": command}, remark="I will run a command.")

    def build_failing_call(self):
        return ToolCall("read_file", {"file_path": "missing.py"})

    def build_subagent_call(self):
        return ToolCall("invoke_agent", {"agent_name": "generalist", "prompt": "Help."})


def _build_add_file_patch(name):
    return f"*** Begin Patch\n*** Add File: {name}\n+x\n*** End Patch"
