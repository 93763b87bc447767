"""Initialised clones on a hub, with workers whose steps are each done by a shell script."""

import contextlib
import json
import re
import subprocess

from tests.hub_connector.harness import HUB_SETTINGS, get_hub_status
from tests.support.machines import Machine
from tests.support.projects import CHECK, write_executable
from tests.support.repositories import create_repository, run_git

# A step's script is KEY.sh, ROLE.sh or default.sh in $SCRATCH. KEY is the end of its id, such as part-01.
_AGENT_SCRIPT = r"""#!/bin/sh
KEY=${COVEY_TASK_ID#*-}
ROLE=$(sed -n 's/.*"role":"\([a-z_]*\)","result_schema".*/\1/p' "$COVEY_TASK_FILE")
echo "$KEY" >> "$SCRATCH/runs"
RUN=$(grep -cxF "$KEY" "$SCRATCH/runs")
cat > "$SCRATCH/$KEY.prompt.$RUN"
cp "$COVEY_TASK_FILE" "$SCRATCH/$KEY.json"
echo "$(basename "$0")" > "$SCRATCH/$KEY.agent"
for NAME in "$KEY" "$ROLE" default; do [ -e "$SCRATCH/$NAME.sh" ] && break; done
. "$SCRATCH/$NAME.sh"
"""


def format_reply(value):
    """Return a script that prints `value` as JSON."""
    return f"cat <<'END'\n{json.dumps(value)}\nEND"


def format_plan(*parts):
    """Return a planner's script. Each of `parts` is a title, or the fields of a part."""
    subtasks = [{"body": "Do it."} | ({"title": part} if isinstance(part, str) else part) for part in parts]
    return format_reply({"subtasks": subtasks})


class RepositoryHarness:
    """`owner` hosts the hub, and has the clone `repository`. A script sees $RUN and $SCRATCH."""

    def __init__(self, root, hub_host):
        self.root, self.scratch = root, root / "scratch"
        self.scratch.mkdir()
        self._cleanup = contextlib.ExitStack()
        self.repository = create_repository(root / "repository", {"shared": f"start\n{root}\n"})
        # The same node as `hub_host`, with this test's directory and environment.
        self.owner = Machine(hub_host.path.parent, hub_host.label, **HUB_SETTINGS)
        self._initialise(self.owner, self.repository)
        self.set_scripts(reviewer=format_reply({"score": 90, "feedback": "Fine."}), aggregator="echo Summary")

    def add_clone(self, label, *, token=None, is_initialised=True, **settings):
        """Return a machine with a clone that has no remote, which has joined the hub by its URL."""
        machine = Machine(self.root, label, **settings)
        self._cleanup.callback(machine.stop_node)
        run_git(self.root, "clone", "--no-local", self.repository, clone := self.root / f"{label}-clone")
        run_git(clone, "remote", "remove", "origin")
        self._initialise(machine, clone, is_initialised=is_initialised)
        token = token or re.search(r"covey_join_\S+", self.owner.run_command("hub", "invite").stdout)[0]
        machine.run_command("hub", "join", get_hub_status(self.owner).url, "--token", token, "--work")
        return machine

    def set_scripts(self, **scripts):
        for name, script in scripts.items():
            (self.scratch / f"{name.replace('_', '-')}.sh").write_text(script)

    def start_worker(self, machine=None, *options, agent="script"):
        """Return a worker once it has asked the hub for work."""
        if not (self.scratch / agent).exists():
            write_executable(self.scratch / agent, _AGENT_SCRIPT)
        worker = self.start_command(machine or self.owner, "work", *options, "--", self.scratch / agent)
        assert any("waiting." in line or "started:" in line for line in iter(worker.stderr.readline, ""))
        return worker

    def start_command(self, machine, *arguments, **options):
        process = machine.spawn_command(*arguments, stderr=subprocess.PIPE, text=True, **options)
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        return process

    def run_swarm(self, *arguments, status=0, stdin=""):
        """Return the run that `covey swarm --json` prints, and its log."""
        result = self.owner.run_command("swarm", *arguments, "--json", stdin=stdin, check=False)
        assert result.returncode == status, result.stderr
        return json.loads(result.stdout)["run"], result.stderr

    def run_git(self, *arguments):
        return run_git(self.repository, *arguments)

    def list_files(self, revision="main"):
        return set(self.run_git("ls-tree", "-r", "--name-only", revision).splitlines())

    def list_runs(self):
        return (self.scratch / "runs").read_text().split()

    def read_prompt(self, key, run=1):
        return (self.scratch / f"{key}.prompt.{run}").read_text("utf-8")

    def read_agent_name(self, key):
        return (self.scratch / f"{key}.agent").read_text().strip()

    def close(self):
        self._cleanup.close()

    def _initialise(self, machine, clone, *, is_initialised=True):
        machine.cwd = clone
        machine.env["SCRATCH"] = str(self.scratch)
        if is_initialised:
            machine.run_command("init", "--yes", "--check", CHECK)


def get_branch(run):
    return f"covey/swarm-{run['task_id'][-8:]}"
