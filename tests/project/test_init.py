"""`covey init`, `covey.toml` and local approval."""

import tomllib

import pytest

from covey.errors import CoveyError
from covey.project.config import ProjectConfig, read_config
from covey.project.detection import detect_toolchains
from tests.support.programs import require_program
from tests.support.projects import CHECK

TEST_SCRIPT = '{"scripts": {"test": "node --test"}}'


def test_init_detects_runs_and_approves_and_workers_then_use_worktrees(project):
    require_program("make")
    project.commit_files({"Makefile": "test:\n\tpwd >> $$SCRATCH/checks\n"})
    assert "Nothing was approved" in project.run_covey("init", status=1)
    assert not (project.scratch / "checks").exists()

    assert "with your permissions" in project.run_covey("init", stdin="y\n")
    assert tomllib.loads((project.repository / "covey.toml").read_text()) == {
        "check": "make test",
        "target": "main",
    }
    project.add_task("t", "echo > work")
    project.run_covey("work", "--until-empty", "--", project.scratch / "script")
    assert (project.get_task("t").check, project.get_task("t").branch) == ("passed", "covey/t")
    assert str(project.repository) not in (project.scratch / "checks").read_text().split()


def test_command_from_a_changed_file_does_not_run_until_it_is_approved(project):
    path = project.repository / "covey.toml"
    path.write_text('# Ours\ncheck = "true"\n')
    project.add_task("t", "echo > work")
    assert "has not been approved" in project.run_worker(status=1)
    project.run_covey("init", "--yes")

    path.write_text('# Ours\ncheck = "true"\nsetup = "touch $SCRATCH/ran"\n')
    for command in (["work", "true"], ["merge"]):
        assert "changed since it was approved: `setup`" in project.run_covey(*command, status=1)
    project.set_script("t", f"echo > work; {project.covey_executable} init --yes || true")
    project.run_worker("--check", "true")
    assert not (project.scratch / "ran").exists()

    project.run_covey("init", "--yes", "--check", "test -e shared")
    assert path.read_text() == '# Ours\ncheck = "test -e shared"\nsetup = "touch $SCRATCH/ran"\n'
    assert (project.scratch / "ran").exists()


def test_failing_baseline_is_shown(project):
    (project.repository / "uncommitted").touch()
    output = project.run_covey("init", "--yes", "--check", "ls uncommitted")
    assert "The check fails on main" in output
    assert "No such file" in output


@pytest.mark.parametrize(
    ("options", "content", "cause"),
    [
        (["--check", "no-such-program --fast"], None, "`check` command cannot run: no-such-program"),
        (["--check", "true", "--setup", "echo broken mirror; false"], None, "broken mirror"),
        ([], None, "--check"),
        ([], 'check = "true"\ntarget = "trunk"\n', "trunk, does not exist"),
        ([], "check = 5\n", "`check`"),
    ],
)
def test_bad_input_names_its_cause_and_leaves_nothing_behind(project, options, content, cause):
    path = project.repository / "covey.toml"
    if content:
        path.write_text(content)
    assert cause in project.run_covey("init", "--yes", *options, status=1)
    assert (path.read_text() if path.exists() else None) == content
    assert (project.list_worktrees(), len(project.run_git("worktree", "list").splitlines())) == ([], 1)
    assert not (project.machine.path / "projects").exists()


def test_check_that_imports_the_users_checkout_is_refused(project):
    project.commit_files({"src/shop/__init__.py": "", ".gitignore": ".venv\n"})
    project.machine.env |= project.create_editable_environment()
    output = project.run_covey("init", "--yes", "--check", "python -c 'import shop'", status=1)
    assert "src/shop/__init__.py from your checkout" in output


def test_commit_message_template_takes_text_that_never_reaches_a_shell(project):
    (project.repository / "covey.toml").write_text(
        f'check = "{CHECK}"\ncommit_message = "[{{task_id}}] {{title}}"\n'
    )
    project.run_covey("init", "--yes")
    title = "$(touch $SCRATCH/owned) `touch $SCRATCH/owned` {summary} --amend"
    project.add_task("t", "echo > work", title=title)
    project.run_worker("--merge")
    assert project.run_git("log", "-1", "--format=%s") == f"[t] {title}"
    assert not (project.scratch / "owned").exists()


@pytest.mark.parametrize(
    "content",
    [b'\xef\xbb\xbfcheck = "make"\r\ncopy = [".env"]\r\ncheck_timeout_seconds = 9\r\n',
     b"\n\nCheck =\xc2\xa0'make'\nCOPY = '.env'\ncheck-timeout-seconds = '9'"],
)  # fmt: skip
def test_file_as_users_save_it_reads_like_a_clean_one(tmp_path, content):
    (tmp_path / "covey.toml").write_bytes(content)
    assert read_config(tmp_path / "covey.toml") == ProjectConfig(
        check="make", copy=(".env",), check_timeout_seconds=9
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('chek = "make"', "unknown key, `chek`. Did you mean `check`?"),
        ('check = ["make", "test"]', "`check` to be one shell command"),
        ("check = make test", "line 1, `check = make test`"),
        ("check_timeout_seconds = 0", "`check_timeout_seconds` to be a number above 0"),
        ('commit_message = "{title.__class__}"', "`commit_message`"),
        ('commit_message = "{title"', "`commit_message`"),
        ('copy = ["../secrets"]', "`copy` to name paths inside"),
        ('check = "a"\nCheck = "b"', "`check` twice"),
    ],
)
def test_wrong_file_names_the_key(tmp_path, content, cause):
    (tmp_path / "covey.toml").write_text(content)
    with pytest.raises(CoveyError) as error:
        read_config(tmp_path / "covey.toml")
    assert cause in str(error.value)


@pytest.mark.parametrize(
    ("files", "setup", "check"),
    [
        ({"package.json": TEST_SCRIPT, "package-lock.json": ""}, "npm ci", "npm test"),
        ({"package.json": TEST_SCRIPT, "pnpm-lock.yaml": ""}, "pnpm install --frozen-lockfile", "pnpm test"),
        ({"Cargo.toml": "", "package.json": "{}"}, "", "cargo test --workspace"),
        ({"go.mod": "", "Makefile": "test:"}, "", "go test ./..."),
        ({"Makefile": "test := 1\ncheck: build"}, "", "make check"),
        (
            {
                "pyproject.toml": "[project]\n[dependency-groups]\ntests = []",
                "uv.lock": 'name = "pytest"',
                "test_a.py": "",
            },
            "uv sync --locked --group tests",
            "uv run --no-sync python -m pytest",
        ),
        (
            {
                "pyproject.toml": "[project.optional-dependencies]\ndev = []",
                "requirements.txt": "",
                "test_a.py": "",
            },
            'python3 -m venv .venv && .venv/bin/python -m pip install -q -e ".[dev]" '
            "-r requirements.txt pytest",
            "python -m pytest",
        ),
    ],
)
def test_detect_toolchains(tmp_path, files, setup, check):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert [(each.setup, each.check) for each in detect_toolchains(tmp_path, require_tests=True)] == [
        (setup, check)
    ]
