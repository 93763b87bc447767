"""Bundles between two real repositories."""

import contextlib
import random
import subprocess

import pytest

from covey.git.bundle import BundleError, create_bundle, import_bundle
from covey.git.command import Git, get_clean_environment
from covey.system.process_runner import ProcessRunner
from tests.support.repositories import commit_files, create_repository, run_git


@pytest.fixture
def open_git():
    with contextlib.closing(ProcessRunner()) as runner:
        yield lambda directory: Git(runner, directory, get_clean_environment())


@pytest.fixture
def clones(tmp_path):
    sender = create_repository(tmp_path / "sender", {"large": generate_text(200_000)})
    run_git(tmp_path, "clone", "--no-local", sender, "receiver")
    return sender, tmp_path / "receiver"


def generate_text(size):
    return "".join(f"{random.randbytes(32).hex()}\n" for _ in range(size // 65))


def list_git_files(repository):
    return {path: path.is_file() and path.read_bytes() for path in (repository / ".git").rglob("*")}


def assert_refused(git, path, commit, code="invalid_bundle", **options):
    files = list_git_files(git.directory)
    with pytest.raises(BundleError) as caught:
        import_bundle(git, path, "t", commit, **options)
    assert caught.value.code == code, caught.value
    assert list_git_files(git.directory) == files


@pytest.mark.parametrize("size", [1_000, 400_000], ids=["loose", "packed"])
def test_bundle_holds_only_what_the_receiver_lacks_and_any_damage_is_refused(
    clones, open_git, tmp_path, size
):
    (sender, receiver), path = clones, tmp_path / "bundle"
    base = run_git(sender, "rev-parse", "HEAD")
    commit = commit_files(sender, {"large": (sender / "large").read_text() + generate_text(size)})
    assert create_bundle(open_git(sender), commit, ["0" * 40, "--all", base], path) == [base]
    content, git = path.read_bytes(), open_git(receiver)
    assert len(content) < size + 1_000
    run_git(receiver, "bundle", "verify", path)

    ref, middle = f"refs/covey/commits/{commit}".encode(), len(content) // 2
    for damaged in (
        b"",
        content[:30],
        content[:middle],
        content[:-1],
        content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :],
        content.replace(ref, b"refs/heads/main"),
        content.replace(ref, b"refs/covey/../heads/main"),
        content.replace(ref, b"%b\n%b refs/tags/v1" % (ref, commit.encode())),
    ):
        path.write_bytes(damaged)
        assert_refused(git, path, commit)
    path.write_bytes(content.replace(commit.encode(), b"1" * 40))
    assert_refused(git, path, "1" * 40)
    path.write_bytes(content.replace(base.encode(), b"1" * 40))
    assert_refused(git, path, commit, "missing_prerequisite")
    path.write_bytes(content)
    assert_refused(git, path, base)
    assert_refused(git, path, commit, "bundle_too_large", max_bytes=len(content) - 1)

    for _ in range(2):
        assert run_git(receiver, "rev-parse", import_bundle(git, path, "t", commit)) == commit
    assert run_git(receiver, "rev-parse", "main") == base
    run_git(receiver, "fsck", "--strict")


def test_commit_that_would_write_into_the_git_directory_is_refused(clones, open_git, tmp_path):
    (sender, receiver), path = clones, tmp_path / "bundle"
    base, tree = run_git(sender, "rev-parse", "HEAD", "HEAD^{tree}").split()
    entry = f"040000 tree {tree}\t.git\n"
    tree = subprocess.check_output(["git", "mktree"], input=entry, text=True, cwd=sender).strip()
    commit = run_git(sender, "commit-tree", tree, "-p", base, "-m", "Invalid")
    create_bundle(open_git(sender), commit, [base], path)
    assert_refused(open_git(receiver), path, commit)


def test_commit_that_the_receiver_has_and_a_whole_sha256_history_travel(open_git, tmp_path):
    sender, receiver, path = tmp_path / "sender", tmp_path / "receiver", tmp_path / "bundle"
    for directory in (sender, receiver):
        run_git(tmp_path, "init", "--object-format=sha256", directory)
    commit = commit_files(sender, {"file": "text"})
    for receiver_commits in ([], [commit]):
        assert create_bundle(open_git(sender), commit, receiver_commits, path) == receiver_commits
        assert (
            run_git(receiver, "show", f"{import_bundle(open_git(receiver), path, 't', commit)}:file")
            == "text"
        )


def test_shallow_clone_exchanges_only_commits_above_its_boundary(clones, open_git, tmp_path):
    (full, behind), shallow, path = clones, tmp_path / "shallow", tmp_path / "bundle"
    root, boundary = run_git(full, "rev-parse", "HEAD"), commit_files(full, {"second": ""})
    run_git(tmp_path, "clone", "--depth=1", full.as_uri(), shallow)
    for sender, receiver in ((full, shallow), (shallow, full)):
        commit = commit_files(sender, {sender.name: ""})
        create_bundle(open_git(sender), commit, [boundary], path)
        import_bundle(open_git(receiver), path, "t", commit)

    with pytest.raises(BundleError) as caught:
        create_bundle(open_git(shallow), commit, [root], path)
    assert caught.value.code == "shallow_history"
    commit = commit_files(behind, {"old": ""})
    for receiver_commits in ([root], []):
        create_bundle(open_git(behind), commit, receiver_commits, path)
        assert_refused(open_git(shallow), path, commit, "shallow_history")
