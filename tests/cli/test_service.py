"""`covey service`, under a real systemd user manager."""

import contextlib
import json
import os
import plistlib
import shlex
import subprocess
import sys
import venv
from pathlib import Path

import psutil
import pytest

from covey.cli.commands.service.environment import select_environment
from covey.client.service_store import StoredService
from covey.errors import CoveyError
from covey.system.services import get_service_manager
from covey.system.services.base import MAX_START_COUNT, Unit
from tests.support.machines import Machine, has_exited
from tests.support.notifications import start_http_receiver
from tests.support.programs import require_program
from tests.support.projects import ProjectHarness, write_executable
from tests.support.systemd import start_user_manager
from tests.support.waiting import wait_until
from tests.worker.test_usage import HANG, print_result

pytestmark = pytest.mark.posix
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs systemd")

SPECIAL_NAME = "my 100%h $HOME 'é\" \\n"
SECRET = "sk-0123456789abcdef"


@pytest.fixture
def manager(tmp_path):
    with start_user_manager(tmp_path / "home") as user_manager:
        yield user_manager


@pytest.fixture
def project(tmp_path, manager):
    (root := tmp_path / SPECIAL_NAME).mkdir()
    with contextlib.closing(ProjectHarness(root)) as harness:
        harness.machine.env |= manager.environment
        harness.machine.env["PATH"] = f"{harness.scratch}{os.pathsep}{os.environ['PATH']}"
        yield harness


def read_statuses(project):
    output = project.machine.run_command("service", "status", "--json", check=False).stdout
    return {status["name"]: status for status in json.loads(output)}


def wait_for_state(project, name, state):
    return wait_until(lambda: (status := read_statuses(project)[name])["state"] == state and status)


def get_unit_pid(manager, project, name):
    unit_id = StoredService(project.machine.state_directory, name).unit_id
    return int(manager.run_systemctl(f"show --property=MainPID --value {unit_id}"))


@linux_only
def test_pool_keeps_its_work_across_a_logout(project, manager):
    project.machine.env |= {"AGENT_API_KEY": SECRET, "OTHER_TOKEN": "other-secret", "TOOL_HOME": "/opt/$x"}
    project.add_task(
        "task",
        f"""if [ $RUN = 1 ]; then echo started > partial; touch "$SCRATCH/started"; {HANG}; fi
        test -e partial && echo "$AGENT_API_KEY,$OTHER_TOKEN,$TOOL_HOME,$1" > "$SCRATCH/seen" """,
    )
    output = project.run_covey(
        "service", "install", "--env", "AGENT_API_KEY", "--worktree", "--", "script", f"%i $A {SECRET}"
    )
    assert "node: running" in output
    assert "repository: running" in output
    assert "OTHER_TOKEN" in output
    assert SECRET not in output
    assert project.machine.get_status().pid == get_unit_pid(manager, project, "node")
    unit_paths = [status["unitPath"] for status in read_statuses(project).values()]
    assert not any(SECRET in Path(path).read_text("utf-8") for path in unit_paths)
    command = [require_program("systemd-analyze"), "--user", "verify", *unit_paths]
    verification = subprocess.run(command, env=project.machine.env, capture_output=True, text=True)
    assert (verification.returncode, verification.stderr) == (0, "")

    wait_until((project.scratch / "started").exists)
    manager.log_out()
    assert project.machine.get_status() is None
    assert "partial" in project.list_files("covey/task")

    manager.log_in()
    wait_until(lambda: project.get_task("task").status == "done")
    assert (project.scratch / "seen").read_text() == f"{SECRET},,/opt/$x,%i $A {SECRET}\n"
    assert project.get_task("task").attempts <= 1

    project.run_covey("service", "remove")
    assert project.machine.get_status() is None
    assert not list(manager.unit_directory.rglob("covey*"))
    assert not any(SECRET.encode() in path.read_bytes() for path in project.machine.path.glob("services/*/*"))
    assert "No service is installed" in project.run_covey("service", "status")


@linux_only
def test_node_stays_in_its_unit_through_commands_and_a_crash(project, manager):
    machine = project.machine
    project.run_covey("service", "install")
    other_space = project.run_covey("--space", "other", "service", "install")
    assert "node: running" in other_space
    pids = {machine.get_status().pid}

    project.run_covey("config", "set", "lease_seconds", "60")
    pids.add(get_unit_pid(manager, project, "node"))
    assert machine.get_status().pid in pids

    machine.kill_node()
    pids.add(wait_until(machine.get_status).pid)
    assert len(pids) == 3

    assert "covey service remove" in project.run_covey("stop")
    wait_for_state(project, "node", "stopped")
    assert "node: running" in project.run_covey("--space", "other", "service", "status")

    (config_path := machine.path / "config.json").write_text(config_path.read_text().replace(": 60", ": 0"))
    assert "lease_seconds" in project.run_covey("task", "list", status=1)
    assert "lease_seconds" in wait_for_state(project, "node", "failed")["reason"]


@linux_only
def test_failed_pool_reports_its_reason_and_is_not_restarted_for_ever(project, manager):
    with start_http_receiver() as receiver:
        project.machine.env |= {"COVEY_NOTIFY_URL": receiver.url, "COVEY_NOTIFY_BATCH_SECONDS": "1"}
        output = project.run_covey("service", "install", "--", "later", status=1)
        assert receiver.receive_message()[0] == "Covey: Pool failed"
    del project.machine.env["COVEY_NOTIFY_URL"]
    assert "repository: failed" in output
    assert "later" in read_statuses(project)["repository"]["reason"]
    service = StoredService(project.machine.state_directory, "repository")
    assert manager.run_systemctl(f"show --property=NRestarts --value {service.unit_id}") == "0"
    assert "service repository: failed" in project.run_covey("doctor", status=1)

    write_executable(project.scratch / "later", "#!/bin/sh\n")
    assert "repository: running" in project.run_covey("service", "restart", "repository")
    for _ in range(MAX_START_COUNT - 1):
        service.count_start()
    (process := psutil.Process(get_unit_pid(manager, project, "repository"))).kill()
    wait_until(lambda: has_exited(process))
    assert "crashed 5 times" in wait_for_state(project, "repository", "failed")["reason"]


@linux_only
def test_restart_adopts_a_moved_installation_and_keeps_the_budget(project, manager, tmp_path):
    environment_path = tmp_path / f"old {SPECIAL_NAME}"
    venv.create(environment_path, symlinks=True)
    add_directories = f"import site; list(map(site.addsitedir, {sys.path!r}))\n"
    (next(environment_path.glob("lib/*/site-packages")) / "covey.pth").write_text(add_directories)
    for task_id in "ab":
        project.add_task(task_id, print_result(100, 0.6))
    command = [environment_path / "bin/python", "-m", "covey", "service", "install"]
    command += ["--as", "night", "--max-cost", "1", "--max-tasks", "1", "--", "claude"]
    subprocess.run(command, env=project.machine.env, cwd=project.repository, check=True)
    status = wait_for_state(project, "repository-night", "finished")
    assert "another installation" in status["warnings"][0]

    environment_path.rename(tmp_path / "moved")
    manager.log_out()
    manager.log_in()
    assert "could not run Covey" in wait_for_state(project, "repository-night", "restarting")["reason"]
    project.run_covey("service", "restart")
    status = wait_for_state(project, "repository-night", "finished")
    assert ("$1.20 of $1.00" in status["reason"], status["warnings"]) == (True, [])


@linux_only
def test_nothing_is_installed_without_a_manager_or_by_an_agent(tmp_path):
    machine = Machine(tmp_path, "laptop")
    assert "No systemd user manager" in machine.run_expecting_error("service", "install")
    machine.env["COVEY_WORKER"] = "1"
    assert "Only the user" in machine.run_expecting_error("service", "install")
    assert not machine.path.exists()


def test_windows_has_no_service_manager(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(CoveyError, match="Task Scheduler"):
        get_service_manager()


def test_environment_omits_the_session_and_resolves_temporary_links(tmp_path):
    (link := tmp_path / "fnm_multishells_1").symlink_to(tmp_path / "node")
    kept = {"JAVA_HOME": "/opt/java", "COVEY_NETWORK": "lan"}
    shell = kept | {"PATH": f"{link}/bin:/bin", "SSH_AUTH_SOCK": "/tmp/ssh", "COVEY_SPACE": "work"}
    shell["HTTPS_PROXY"] = "http://me:proxy-password@proxy"

    expected = kept | {"PATH": f"{tmp_path.resolve()}/node/bin:/bin"}
    assert select_environment(shell, ()) == (expected, ["HTTPS_PROXY"])
    with pytest.raises(CoveyError) as error:
        select_environment(shell, [f"KEY={SECRET}"])
    assert SECRET not in str(error.value)


def test_launchd_agent_is_loaded_once_and_then_kickstarted(tmp_path, monkeypatch):
    state_path, log_path = (shlex.quote(str(tmp_path / name)) for name in ("state", "log"))
    write_executable(
        tmp_path / "launchctl",
        f"""#!/bin/sh
        case $1 in
        print) exec cat {state_path};;
        bootstrap|kickstart) printf '\\tstate = running\\n\\tpid = 7\\n' > {state_path};;
        bootout) rm {state_path};;
        esac
        echo $1 >> {log_path}""",
    )
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(sys, "platform", "darwin")
    launchd, unit = get_service_manager(), Unit("covey-node", "Node", [f"/<{SPECIAL_NAME}&", "run"], 1)

    assert plistlib.loads(launchd.render_unit(unit))["ProgramArguments"] == unit.command
    launchd.start_unit(unit.unit_id)
    assert launchd.get_state(unit.unit_id) == "running"
    (tmp_path / "state").write_text("\tstate = not running\n\tlast exit code = 78: EX_CONFIG\n")
    assert launchd.get_state(unit.unit_id) == "failed"
    launchd.start_unit(unit.unit_id)
    launchd.stop_unit(unit.unit_id)
    assert launchd.get_state(unit.unit_id) == "stopped"
    assert (tmp_path / "log").read_text().split() == ["bootstrap", "kickstart", "bootout"]
