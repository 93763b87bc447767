"""An archive that is damaged or holds anything else is refused, and changes nothing."""

import contextlib
import zipfile

import pytest

from covey.git.bundle import BundleError
from covey.git.commit_archive import create_archive, import_archive
from covey.git.repository import Repository
from covey.system.process_runner import ProcessRunner
from tests.support.repositories import commit_files, create_repository, run_git


@pytest.mark.parametrize("fault", ["truncated", "../outside", "0" * 64, "oversized"])
def test_invalid_archive_is_refused(tmp_path, fault):
    sender = create_repository(tmp_path / "sender")
    run_git(tmp_path, "clone", "--no-local", sender, receiver := tmp_path / "receiver")
    base, commit = run_git(sender, "rev-parse", "HEAD"), commit_files(sender, {"new": "text"})
    with contextlib.closing(ProcessRunner()) as runner:
        create_archive(
            Repository(sender, runner).git, commit, [base], path := tmp_path / "commit.zip", 10_000
        )
        repository, content = Repository(receiver, runner), path.read_bytes()
        if fault == "truncated":
            path.write_bytes(content[:-30])
        elif fault != "oversized":
            with zipfile.ZipFile(path, "a") as archive:
                archive.writestr(fault, "text")
        with pytest.raises(BundleError):
            import_archive(repository.git, path, "t", commit, 100 if fault == "oversized" else 10_000)
        assert not repository.has_commit(commit)
        assert not (receiver / ".git/lfs").exists()

        path.write_bytes(content)
        import_archive(repository.git, path, "t", commit, 10_000)
        assert repository.has_commit(commit)
