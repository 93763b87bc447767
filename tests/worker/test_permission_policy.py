"""Which permission requests are allowed without a user."""

import pytest
from msgspec.structs import replace

from covey.worker.drivers.supervision import PermissionRequest
from covey.worker.permission_policy import Scope, compute_request_digest, describe_request, is_allowed

pytestmark = pytest.mark.posix


@pytest.fixture
def scope(tmp_path):
    root = tmp_path / "state/worktrees/job-1"
    (root / "src/deep").mkdir(parents=True)
    (tmp_path / "outside/child").mkdir(parents=True)
    for name, target in {
        "out": tmp_path / "outside/child",
        "dangling": tmp_path / "outside/new",
        "deep": root / "src/deep",
        "settings": root / ".claude",
    }.items():
        (root / name).symlink_to(target)
    commands = ("ruff check && pytest", "cd web && rm -rf build")
    return Scope(directory=root, roots=(root,), project_commands=commands, state_directory=tmp_path / "state")


def build_command_request(command):
    return PermissionRequest(title="pytest", kind="execute", command=command)


def build_edit_request(*paths):
    return PermissionRequest(title="Edit", kind="edit", paths=tuple(map(str, paths)))


def test_only_the_projects_exact_commands_are_allowed(scope):
    allowed = [
        *("pytest", "ruff check && pytest", "pytest && ruff check", "pytest 2>&1", "cd web && rm -rf build"),
        *("/bin/bash -lc 'ruff check && pytest'", f"cd {scope.directory} && pytest", "cd '.' && pytest"),
    ]
    refused = [
        *(f"pytest{operator}touch x" for operator in ("; ", " && ", " || ", " | ", " & ", "\n", "\r")),
        *("pytest $(touch x)", "pytest `touch x`", "pytest > x", "pytest --basetemp=x", "X=1 pytest"),
        *("touch x && pytest", "pytest &&", "pytest2", "rm -rf build", "cd .. && pytest", "cd out && pytest"),
        *("sh -c 'pytest'; touch x", "sh -c 'pytest; touch x'", "./sh -c 'pytest'", 'sh -c "pytest$X"'),
        *('cd "$(touch x)/.." && pytest', "cd . && pytest; touch x", ""),
    ]
    assert [each for each in allowed + refused if is_allowed(build_command_request(each), scope)] == allowed


def test_only_edits_that_stay_in_the_worktree_are_allowed(scope):
    root = scope.directory
    allowed = ["new/file", root / "src/a.py", "src/../a.py", "deep/a.py", ".gitignore"]
    refused = [
        *("../job-2/a.py", f"{root}0/a.py", root / "src/../../a.py", "~/a.py", root / "~/a.py", "a\0b", ""),
        *("out/a.py", "out/../a.py", "dangling", "deep/../../a.py", "missing/../out/a.py"),
        *(".git", "sub/.GIT/hooks/pre-commit", ".claude/settings.json", "settings/a.json", ".mcp.json"),
    ]
    assert [each for each in allowed + refused if is_allowed(build_edit_request(each), scope)] == allowed
    assert not is_allowed(build_edit_request("a.py", "../a.py"), scope)
    assert not is_allowed(build_edit_request(), scope)


def test_state_directory_is_not_editable_from_a_directory_that_contains_it(scope, tmp_path):
    scope = replace(scope, directory=tmp_path, roots=(tmp_path,))
    assert is_allowed(build_edit_request("notes.md"), scope)
    assert not is_allowed(build_edit_request("state/permissions/project.json"), scope)


def test_only_coveys_own_mcp_server_is_allowed(scope):
    request = PermissionRequest(title="mcp__covey__list_tasks", kind="other")
    servers = ["covey", "covey2", ""]
    assert [name for name in servers if is_allowed(replace(request, mcp_server=name), scope)] == ["covey"]


def test_request_has_one_digest_in_every_worktree_and_names_the_real_file(scope, tmp_path):
    other_root = scope.directory.with_name("job-2")
    other_scope = replace(scope, directory=other_root, roots=(other_root,))
    digest = compute_request_digest(build_command_request(f"rm -r {scope.directory}/build"), scope)

    assert compute_request_digest(build_command_request(f"rm -r {other_root}/build"), other_scope) == digest
    assert compute_request_digest(build_command_request("rm -r $WORKTREE/build"), scope) != digest
    assert describe_request(build_edit_request("out/a.py"), scope) == f"edit {tmp_path}/outside/child/a.py"
