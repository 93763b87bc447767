"""Pooled worktrees: where an attempt starts, what it commits, and what happens to everything else."""

import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.programs import require_program
from tests.support.projects import write_executable
from tests.support.repositories import create_repository, run_git
from tests.support.waiting import wait_until
from tests.support.workers import read_log_until, wait_for_exit, wait_for_log


def wait_for_pid_file(path):
    return psutil.Process(int(wait_until(lambda: path.exists() and path.read_text().strip())))


def add_submodule(project, tmp_path):
    library = create_repository(tmp_path / "library", {"library.txt": "library\n"})
    project.run_git("-c", "protocol.file.allow=always", "submodule", "add", library, "vendor/library")
    project.commit_files({})
    # Only the user's checkout has the objects now.
    library.rename(tmp_path / "unreachable")


def test_dependent_starts_from_its_dependencies_and_the_checkout_is_untouched(project):
    head = project.run_git("rev-parse", "HEAD")
    project.add_task("a", "echo a > a")
    project.add_task("Odd..id:1", "git mv shared renamed")
    project.add_task("both", "cat a renamed > both", deps=["a", "Odd..id:1"])
    project.run_worker("--jobs", 2)

    assert project.run_git("show", "covey/both:both") == "a\nstart"
    assert project.run_covey("task", "diff", "both", "--stat").startswith(" both | 2 ++\n 1 file changed")
    assert (project.run_git("rev-parse", "HEAD"), project.run_git("status", "--porcelain")) == (head, "")


@pytest.mark.parametrize("is_indirect", [False, True])
def test_dependent_of_a_task_that_the_user_squashed_starts_from_the_target(project, is_indirect):
    project.add_task("draft", "echo draft > shared")
    if is_indirect:
        project.add_task("middle", "echo > middle", deps="draft")
    project.run_worker()
    project.run_git("merge", "--squash", "covey/draft")
    project.commit_files({})
    head = project.commit_files({"shared": "final\n"})
    project.add_task("dependent", "cat shared; git rev-parse HEAD", deps="middle" if is_indirect else "draft")
    project.run_worker()

    content, start = project.get_task("dependent").result.split()
    assert (content, start == head) == ("final", not is_indirect)


def test_conflicting_dependencies_are_resolved_without_git_commands(project):
    for name in "abc":
        project.add_task(name, f"echo {name} > shared; echo > {name}")
    project.add_task(
        "all",
        """if [ $RUN = 1 ]; then git status --short; cat shared; exit 1
        elif [ $RUN = 3 ]; then echo abc > shared; fi""",
        deps=["a", "b", "c"],
    )
    project.run_worker()

    assert "UU shared" in project.read_prompt("all", 2)
    for run in (1, 2):
        assert "A merge is in progress, with conflicts in these files" in project.read_prompt("all", run)
    assert "still have conflict markers:\n\n```\nshared" in project.read_prompt("all", 3)
    assert project.list_branches() == ["covey/a", "covey/all", "covey/b", "covey/c", "main"]
    assert project.list_files("covey/all") == {"a", "b", "c", "shared"}
    assert project.run_git("rev-list", "covey/a", "covey/b", "covey/c", "^covey/all") == ""
    assert project.run_git("log", "-S<<<<<<<", "-m", "--format=%h", "covey/all") == ""


@pytest.mark.parametrize("first_run", ["true", "git add -A; git commit -qm Merge; exit 1"])
def test_conflict_without_markers_needs_a_change_or_a_choice(project, first_run):
    project.commit_files({name: f"{name}\n" for name in ("deleted", "restored", "moved")})
    write_binaries = 'for name in logo icon \'a b\'; do printf "\\0$COVEY_TASK_ID" > "$name"; done'
    project.add_task("a", f"{write_binaries}; rm deleted restored; mv moved left")
    project.add_task("b", f"{write_binaries}; echo b > deleted; echo b > restored; mv moved right")
    project.add_task("c", "printf '\\0c' > logo")
    project.add_task(
        "all",
        f"""if [ $RUN = 1 ]; then {first_run}
        elif [ $RUN = 2 ]; then touch logo; echo 'COVEY_KEEP: theirs5 logo'
        elif [ $RUN = 3 ]; then
            printf '\\0all' > icon; rm left
            printf 'COVEY_KEEP: %s\\n' 'theirs icon' 'theirs logo' 'ours deleted' 'theirs restored'
            echo '- `COVEY_KEEP: ours a b`'
        else printf 'Merged\\nCOVEY_KEEP: theirs right\\n'; fi""",
        deps=["a", "b", "c"],
    )
    project.run_worker()

    for run in (1, 2, 3):
        prompt = project.read_prompt("all", run)
        assert "`COVEY_KEEP: SIDE PATH`" in prompt
        assert "deleted: ours has no such file, theirs has git object " in prompt
    assert "nor chose a side:\n\n```\nright\n```" in project.read_prompt("all", 4)
    assert project.get_task("all").result == "Merged"
    paths = project.list_files("covey/all") - {"shared"}
    contents = {path: project.run_git("show", f"covey/all:{path}") for path in paths}
    # Dependencies are merged in reverse order, so `theirs` is c.
    assert contents == {"logo": "\0c", "icon": "\0all", "a b": "\0a", "restored": "b", "right": "moved"}


def test_agent_chooses_a_side_of_a_submodule_conflict(project, tmp_path):
    add_submodule(project, tmp_path)
    library, commits = project.repository / "vendor/library", {}
    base = run_git(library, "rev-parse", "HEAD")
    for name in "ab":
        identity = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid")
        commits[name] = run_git(library, *identity, "commit-tree", "HEAD^{tree}", "-p", base, "-m", name)
        run_git(library, "branch", name, commits[name])
        project.add_task(name, f"git -C vendor/library checkout -q {commits[name]}")
    project.add_task("both", "[ $RUN = 1 ] || echo COVEY_KEEP: theirs vendor/library", deps=["a", "b"])
    project.run_worker()
    assert project.run_git("rev-parse", "covey/both:vendor/library") == commits["b"]


def test_agent_cannot_drop_a_dependency_by_aborting_its_merge(project):
    for name in "ab":
        project.add_task(name, f"echo {name} > shared; echo > {name}")
    project.add_task(
        "both",
        "if [ $RUN = 1 ]; then git merge --abort; echo > own; else echo ab > shared; fi",
        deps=["a", "b"],
    )
    project.run_worker()
    assert project.list_files("covey/both") == {"a", "b", "own", "shared"}
    assert project.run_git("show", "covey/both:shared") == "ab"


@pytest.mark.parametrize("exit_status", [0, 1])
def test_rename_of_only_the_case_is_committed_where_git_ignores_case(project, exit_status):
    project.commit_files({"docs/guide.md": "guide\n", "docs/old.md": "old\n", "readme": "text\n"})
    project.run_git("config", "core.ignoreCase", "true")
    project.add_task(
        "rename",
        f"""[ $RUN = 1 ] || exit 0
        mv readme README; echo more >> README; mv docs Docs; rm Docs/old.md; echo > Docs/new.md
        exit {exit_status}""",
    )
    project.run_worker()
    assert project.list_files("covey/rename") == {"Docs/guide.md", "Docs/new.md", "README", "shared"}
    assert project.run_git("show", "covey/rename:README") == "text\nmore"


def test_submodules_are_checked_out_and_work_inside_one_is_kept(project, tmp_path):
    add_submodule(project, tmp_path)
    config = (project.repository / ".git/config").read_text()
    project.add_task("reads", "cat vendor/library/library.txt")
    project.add_task("writes", "echo mine > vendor/library/new.txt; echo > outside")
    log = project.run_worker("--max-failures", 1, status=1)

    assert project.get_task("reads").result == "library"
    task = project.get_task("writes")
    assert (task.status, "vendor/library" in task.last_error) == ("open", True)
    (retained,) = project.list_worktrees()
    assert (str(retained) in log, "outside" in project.list_files("covey/writes")) == (True, True)
    project.set_script("writes", "true")
    project.run_worker()
    assert (retained / "vendor/library/new.txt").read_text() == "mine\n"
    assert (project.repository / ".git/config").read_text() == config


@pytest.mark.parametrize(
    "script", ["echo mine > vendor/library/new.txt", "git init -q clone; echo mine > clone/new.txt"]
)
def test_files_in_an_empty_submodule_or_a_nested_repository_are_kept(project, tmp_path, script):
    add_submodule(project, tmp_path)
    project.run_git("submodule", "deinit", "--all")
    project.add_task("t", script)
    project.run_worker("--max-failures", 1, status=1)
    assert project.get_task("t").status == "open"
    assert [path.read_text() for path in project.list_worktrees()[0].rglob("new.txt")] == ["mine\n"]


def test_formatter_hook_and_message_hook_cost_no_extra_run(project):
    project.write_hook("pre-commit", "grep -q UGLY work || exit 0; echo pretty > work; exit 1")
    project.write_hook("commit-msg", "grep -qE '^(feat|fix): [a-z]' $1")
    project.add_task("t", "echo UGLY > work", title="Add the work")
    project.run_worker()
    assert project.list_runs() == ["t"]
    assert project.run_git("show", "covey/t:work") == "pretty"
    assert project.run_git("log", "-1", "--format=%B", "covey/t") == "feat: add the work\n\nCovey-Task: t"


def test_agent_is_asked_for_a_message_that_no_variant_provides(project):
    project.write_hook("commit-msg", "grep -q ^JIRA- $1 || { echo Start with a ticket; exit 1; }")
    project.add_task("t", "echo > work; [ $RUN = 1 ] || echo JIRA-7 Add the work")
    project.run_worker()
    assert "Start with a ticket" in project.read_prompt("t", 2)
    assert project.run_git("log", "-1", "--format=%s", "covey/t") == "JIRA-7 Add the work"


def test_content_that_a_hook_refused_never_enters_the_history(project):
    project.write_hook("pre-commit", "! git diff --cached | grep '^+SECRET'")
    project.add_task(
        "t", "if [ $RUN = 1 ]; then echo SECRET > key; elif [ $RUN = 6 ]; then echo public > key; fi"
    )
    project.run_worker()
    assert (project.get_task("t").attempts, project.list_runs()) == (1, ["t"] * 6)
    assert "SECRET" not in project.run_git("log", "--patch", "covey/t")


@pytest.mark.parametrize("stop", ["timeout", "signal"])
def test_hook_that_hangs_is_stopped_and_the_work_is_kept(project, stop):
    project.write_hook("pre-commit", "echo $$ > $SCRATCH/hook.pid; exec sleep 60")
    project.add_task("t", "echo draft > work")
    worker = project.start_worker(
        "--worktree", "--max-failures", 1, *(["--timeout", 3] * (stop == "timeout"))
    )
    hook = wait_for_pid_file(project.scratch / "hook.pid")
    if stop == "signal":
        worker.send_signal(signal.SIGTERM)
    wait_for_log(worker, 1 if stop == "timeout" else 128 + signal.SIGTERM)
    wait_for_exit(hook)
    assert project.get_task("t").last_error == "git commit was stopped after 3 s in the pre-commit hook" * (
        stop == "timeout"
    )
    assert project.run_git("show", "covey/t:work") == "draft"


def test_failed_signing_stops_the_worker_and_uses_no_attempt(project):
    project.run_git("config", "commit.gpgSign", "true")
    project.run_git("config", "gpg.program", "false")
    project.add_task("t", "echo draft > work")
    assert "could not be signed" in project.run_worker(status=1)
    assert (project.get_task("t").attempts, project.run_git("show", "covey/t:work")) == (0, "draft")


def test_worktree_has_the_checkouts_hooks_settings_and_env_file(project):
    project.commit_files({".gitignore": ".env\n.husky/_\nlocal/\n", ".worktreeinclude": "local/*.json\n"})
    local_files = (".env", ".mcp.json", ".claude/settings.local.json", "local/data.json")
    for name in (*local_files, "local/other.txt"):
        write_executable(project.repository / name, "{}")
    write_executable(project.repository / ".husky/_/pre-commit", "#!/bin/sh\necho > $SCRATCH/hook-ran\n")
    project.run_git("config", "core.hooksPath", ".husky/_")
    project.add_task("t", f"ls {' '.join(local_files)} && test ! -e local/other.txt && echo > work")
    project.run_worker()

    assert (project.scratch / "hook-ran").exists()
    assert project.list_files("covey/t") - project.list_files() == {"work"}
    assert not (project.machine.path / "preserved").exists()


def test_check_tests_the_worktree_although_the_checkout_is_installed_in_editable_mode(project, tmp_path):
    project.commit_files(
        {"pyproject.toml": "", "src/shop/__init__.py": "PRICE = 1\n", ".gitignore": ".venv\n"}
    )
    environment = project.create_editable_environment()
    project.machine.env |= environment
    project.add_task("t", "echo PRICE = 2 > src/shop/__init__.py")
    project.run_worker("--check", "python -c 'import shop; assert shop.PRICE == 2'")
    assert project.list_runs() == ["t"]


def test_worktrees_are_reused_with_their_setup_and_caches(project):
    project.commit_files({".gitignore": "installed/\n", "module.py": "", "requirements.txt": ""})
    for number in range(8):
        project.add_task(
            f"t{number}", f"python3 -c 'import module'; test -e installed/package && echo > file{number}"
        )
    project.add_task("upgrade", "echo new > requirements.txt", deps=[f"t{number}" for number in range(8)])
    project.machine.env.pop("PYTHONDONTWRITEBYTECODE", None)
    setup = "echo >> $SCRATCH/setups; mkdir -p installed; touch installed/package generated.lock"
    project.run_worker("--jobs", 2, "--setup", setup, "--check", "touch report.xml installed/coverage")

    worktree_count = len(project.list_worktrees())
    assert worktree_count <= 2
    assert len((project.scratch / "setups").read_text()) == worktree_count + 1
    assert project.list_files("covey/upgrade") - project.list_files() == {
        f"file{number}" for number in range(8)
    }
    assert not (project.machine.path / "preserved").exists()


def test_empty_directories_neither_repeat_setup_nor_are_removed(project):
    project.add_task("failing", "mkdir .benchmarks; exit 1")
    project.add_task("next", "test -d logs && echo > file")
    project.run_worker("--setup", "echo >> $SCRATCH/setups; mkdir -p logs", status=1)

    assert project.get_task("next").status == "done"
    assert (project.scratch / "setups").read_text() == "\n"


def test_ignored_files_that_the_agent_wrote_are_preserved(project):
    project.commit_files({".gitignore": "out/\n.env\n"})
    (project.repository / ".env").write_text("A=1\n")
    project.add_task("t", "mkdir out; echo report > out/report.txt; echo B=2 >> .env")
    project.add_task("next", "ls out; cat .env", deps="t")
    log = project.run_worker("--check", "mkdir -p out; echo > out/coverage.txt")

    (preserved,) = project.machine.path.glob("preserved/*/*")
    assert str(preserved) in log
    assert str(preserved) in project.run_covey("task", "show", "t")
    files = {path.name: path.read_text() for path in preserved.rglob("*") if path.is_file()}
    assert files == {"report.txt": "report\n", ".env": "A=1\nB=2\n"}
    assert project.get_task("next").result == "coverage.txt\nA=1"


def test_lfs_files_have_their_content(project):
    require_program("git-lfs")
    project.run_git("lfs", "install", "--local")
    project.run_git("lfs", "track", "*.bin")
    project.commit_files({"old.bin": "old content"})
    project.add_task("t", "cat old.bin; printf new > new.bin")
    project.run_worker("--merge", "--check", "grep -q new new.bin")
    assert project.get_task("t").result == "old content"
    assert project.run_git("show", "main:new.bin").startswith("version https://git-lfs")
    assert (project.repository / "new.bin").read_text() == "new"


@pytest.mark.parametrize("name", ["large.log", "small.lfs"])
def test_secret_in_a_large_or_lfs_file_is_not_committed(project, name):
    require_program("git-lfs")
    project.run_git("lfs", "install", "--local")
    project.run_git("lfs", "track", "*.lfs")
    project.commit_files({})
    project.machine.env["DEPLOY_TOKEN"] = "from-the-environment"
    size = 9_000_000 if name == "large.log" else 10
    project.add_task("t", f"head -c {size} /dev/zero > {name}; [ $RUN = 2 ] || echo $DEPLOY_TOKEN >> {name}")
    project.run_worker()
    assert f"The value of DEPLOY_TOKEN is in {name}" in project.read_prompt("t", 2)
    assert project.get_task("t").status == "done"


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_descendant_in_its_own_session_ends_with_the_attempt(project, ending):
    daemon = "import os, time; os.setsid(); print(os.getpid(), flush=True); time.sleep(60)"
    project.add_task(
        "t",
        f"""(nohup {sys.executable} -c '{daemon}' > $SCRATCH/daemon.pid 2>&1 &)
        until [ -e $SCRATCH/go ]; do sleep 0.02; done""",
    )
    worker = project.start_worker()
    descendant = wait_for_pid_file(project.scratch / "daemon.pid")
    if ending == "kill":
        worker.kill()
    else:
        (project.scratch / "go").touch()
    wait_for_exit(descendant)


def test_branch_that_the_user_has_checked_out_is_not_moved(project):
    project.run_git("checkout", "-b", "covey/t")
    project.add_task("t", "echo > work")
    project.run_worker()
    assert "is checked out in" in project.get_task("t").question
    assert project.run_git("status", "--porcelain") == ""


def test_branch_of_an_older_task_with_the_same_id_is_set_aside(project, monkeypatch):
    monkeypatch.setenv("GIT_COMMITTER_DATE", "2020-01-01T00:00:00")
    project.run_git("checkout", "-b", "covey/t")
    old_commit = project.commit_files({"old": ""})
    project.run_git("checkout", "main")
    project.add_task("t", "echo > work")
    project.run_worker()
    assert project.list_files("covey/t") == {"shared", "work"}
    assert run_git(project.repository, "rev-parse", f"covey/t.{old_commit[:8]}") == old_commit


def test_failed_setup_stops_the_worker_and_leaves_nothing_behind(project):
    project.add_task("t", "true")
    assert "no such package" in project.run_worker("--setup", "echo no such package; false", status=1)
    assert (project.get_task("t").attempts, project.list_branches()) == (0, ["main"])
    assert (project.list_worktrees(), len(project.run_git("worktree", "list").splitlines())) == ([], 1)


def test_output_that_only_an_earlier_task_ignored_is_not_committed_by_the_next(project):
    project.add_task("first", "echo build/ > .gitignore")
    project.add_task("second", "echo > work")
    project.run_worker("--check", "mkdir -p build; echo > build/output")
    assert project.list_files("covey/second") == {"shared", "work"}


def test_directory_that_setup_creates_is_not_committed_but_an_agents_file_in_it_is_preserved(project):
    project.add_task("t", "echo mine > vendor/patch; echo > work")
    project.run_worker("--setup", "mkdir -p vendor; touch vendor/package")
    assert project.list_files("covey/t") == {"shared", "work"}
    assert [path.name for path in project.machine.path.glob("preserved/*/*/vendor/*")] == ["patch"]


def test_work_is_committed_and_merged_with_crlf_checkouts_behind_symbolic_links(project, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    project.machine.env |= {
        "COVEY_CONFIG_DIR": str(tmp_path / "link/laptop"),
        "TMPDIR": str(tmp_path / "link"),
    }
    project.machine.cwd = tmp_path / "link/repository"
    project.run_git("config", "core.autocrlf", "true")
    head = project.run_git("rev-parse", "HEAD")
    # An agent's tools write either line ending, whatever the checkout has.
    project.add_task("unchanged", r"printf 'start\n' > shared")
    project.add_task("lf", r"printf 'start\nlf\n' > shared", deps="unchanged")
    project.add_task("crlf", r"printf 'crlf\r\n' >> shared", deps="lf")
    project.run_worker("--check", "grep -q start shared", "--merge")

    assert (project.repository / "shared").read_bytes() == b"start\r\nlf\r\ncrlf\r\n"
    assert project.run_git("cat-file", "-s", "main:shared") == str(len("start\nlf\ncrlf\n"))
    assert project.run_git("status", "--porcelain") == ""
    assert project.run_git("diff", head, project.get_task("unchanged").commit) == ""
    assert not project.get_task("unchanged").dirty


@pytest.mark.parametrize("directory", ["vendor/library", "nested"])
def test_inner_commit_that_the_agent_records_itself_is_kept(project, tmp_path, directory):
    add_submodule(project, tmp_path)
    commit = "git add -A && git -c user.name=a -c user.email=a@example.invalid commit -qm Work"
    project.add_task(
        "t",
        f"[ $RUN = 1 ] || exit 0; git init -q nested; (cd {directory} && echo mine > new.txt && {commit}); "
        f"[ -e nested/new.txt ] || rm -rf nested; {commit}",
    )
    project.run_worker("--max-failures", 1, status=1)
    assert directory in project.get_task("t").last_error
    project.planner.cancel("t")
    project.add_task("next", "true")
    project.run_worker()
    assert (project.list_worktrees()[0] / directory / "new.txt").read_text() == "mine\n"


@pytest.mark.parametrize("command", ["git add -A", "git add -A; git commit -qm Mine"])
def test_copied_file_that_the_agent_adds_stays_out_of_the_history(project, command):
    (project.repository / ".env").write_text("A=1\n")
    project.add_task("t", f"echo > work; {command}")
    project.run_worker()
    assert project.run_git("log", "--format=", "--name-only", "main..covey/t") == "work"


def test_check_that_removes_or_oddly_names_ignored_files_does_not_disable_the_worktree(project):
    project.commit_files({".gitignore": "dist/\n*.log\n"})
    for task_id in "ab":
        project.add_task(task_id, f"mkdir dist; echo > dist/out; echo > {task_id}")
    project.run_worker("--check", "rm -r dist; touch \"$(printf 'caf\\351.log')\" || true")
    assert len(project.list_worktrees()) == 1


def test_ignored_files_are_reported_when_the_agent_switches_branch(project):
    project.commit_files({".gitignore": "*.log\n"})
    project.add_task("t", "git checkout -qb other; echo > work; echo notes > notes.log")
    project.run_worker()
    assert (Path(project.get_task("t").attempt.preserved) / "notes.log").read_text() == "notes\n"


def test_restarted_jobs_resume_all_the_tasks_of_a_killed_worker(project):
    for task_id in "abc":
        project.add_task(
            task_id,
            f"[ $RUN != 1 ] || {{ echo draft > {task_id}; touch $SCRATCH/{task_id}.ready; sleep 60; }}; "
            f"cat {task_id}",
        )
    worker = project.start_worker("--worktree", "--jobs", 3)
    wait_until(lambda: len(list(project.scratch.glob("*.ready"))) == 3)
    worker.kill()
    project.run_worker("--jobs", 3)
    assert [project.get_task(task_id).result for task_id in "abc"] == ["draft"] * 3


def test_secrets_in_client_settings_and_in_a_rotated_file_are_redacted(project):
    (project.repository / ".mcp.json").write_text('{"env": {"A": "b", "GITHUB_TOKEN": "settings-marker"}}')
    (project.repository / ".env.test").write_text("API_KEY=first-marker\n")
    project.add_task("rotate", f"echo API_KEY=second-marker > {project.repository}/.env.test")
    project.add_task("t", "cat .mcp.json .env.test", deps="rotate")
    project.run_worker()
    assert project.get_task("t").result.count("[redacted") == 2


@pytest.mark.parametrize(
    "command",
    ["git switch --detach; git add .; git commit -qm Mine; git switch -", "git stash -u"],
    ids=["commit", "stash"],
)
def test_work_that_the_agent_left_elsewhere_is_kept_and_it_is_asked_to_bring_it_in(project, command):
    restore = (
        "ref=$(grep -o 'refs/covey/saved/.*' $SCRATCH/t.prompt.2); git stash apply $ref || git merge $ref"
    )
    project.add_task("t", f"if [ $RUN = 1 ]; then echo mine > work; {command}; else {restore}; fi")
    assert "refs/covey/saved/" in project.run_worker()
    assert project.run_git("show", "covey/t:work") == "mine"


def test_users_stash_that_the_agent_pops_is_restored_and_not_committed(project):
    (project.repository / "shared").write_text("unfinished\n")
    project.run_git("stash")
    stashes = project.run_git("stash", "list")
    project.add_task("t", "git stash; git stash pop; echo > work")
    project.run_worker()
    assert (project.run_git("stash", "list"), project.run_git("show", "covey/t:shared")) == (stashes, "start")


def test_commit_that_the_agent_makes_on_the_target_goes_through_the_queue_instead(project):
    project.run_covey("init", "--yes", "--check", "true")
    head = project.run_git("rev-parse", "main")
    project.run_git("switch", "-c", "side")
    project.add_task("t", "git switch main; echo > work; git add .; git commit -qm Mine; echo > more")
    assert "moved back" in project.run_worker()
    assert project.run_git("rev-parse", "main") == head
    project.run_covey("merge")
    assert project.list_files() == {"shared", "work", "more"}


def test_consecutive_tasks_in_one_worktree_each_start_from_the_target(project):
    project.write_hook("post-checkout", 'echo "$2" >> $SCRATCH/checkouts')
    project.add_task("first", "mkdir directory; echo > directory/first; echo changed > shared")
    project.add_task("second", "test ! -e directory && test ! -e output && cat shared && git rm -q shared")
    project.add_task("third", "cat shared")
    project.run_worker("--check", "echo > output")

    assert [project.get_task(name).result for name in ("second", "third")] == ["start", "start"]
    assert project.list_files("covey/second") == set()
    assert (project.scratch / "checkouts").read_text().split() == [project.run_git("rev-parse", "main")] * 3


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")
def test_task_starts_from_a_fix_that_was_completed_while_it_waited(project):
    python = Path(project.covey_executable).with_name("python")
    project.add_task(
        "first",
        f"""echo task > shared; {python} -c 'import covey; covey.Agent().complete("first")'
        until [ -e $SCRATCH/go ]; do sleep 0.02; done""",
    )
    project.add_task("dependent", "cat shared", deps="first")
    project.set_script("first-fix", "echo both > shared")
    first_worker = project.start_worker("--worktree", "--max-tasks", 1)
    wait_until(lambda: project.get_task("first").status == "done")
    waiting_worker = project.start_worker("--worktree", "--until-empty")
    read_log_until(waiting_worker, "waits for the work of first")
    waiting_worker.send_signal(signal.SIGSTOP)
    (project.scratch / "go").touch()
    wait_for_log(first_worker)
    project.commit_files({"shared": "user\n"})
    project.run_merge(status=1)
    project.run_worker("--max-tasks", 1)
    waiting_worker.send_signal(signal.SIGCONT)
    wait_for_log(waiting_worker)

    assert (project.list_runs(), project.get_task("dependent").result) == (
        ["first", "first-fix", "dependent"],
        "both",
    )
