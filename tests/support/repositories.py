"""Real git repositories."""

import subprocess

from tests.support.programs import require_program


def run_git(directory, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    command = [require_program("git"), *identity, "-C", str(directory), *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def commit_files(directory, files, message="Change"):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    run_git(directory, "add", "-A")
    run_git(directory, "commit", "--allow-empty", "-m", message)
    return run_git(directory, "rev-parse", "HEAD")


def create_repository(directory, files=None):
    directory.mkdir(parents=True)
    run_git(directory, "init", "-b", "main")
    commit_files(directory, files or {"README.md": str(directory)}, "Start")
    return directory
