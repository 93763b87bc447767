"""A publisher's unfinished jobs on disk: the master key, the manifest, and ciphertext not yet uploaded."""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec
from filelock import FileLock, Timeout
from msgspec import Struct

from covey.config.config_file import replace_file
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.hubclient.sealed import Manifest, compute_sha256
from covey.sealed.identity import ensure_sealed_directory
from covey.system.files import replace_path

_LIST_JOBS_HINT = "`covey sealed jobs` lists the unfinished jobs."
_TASK_ID_PATTERN = re.compile(r"\w{1,100}", re.ASCII)


class Job(Struct, frozen=True):
    """The persisted state of an unfinished job."""

    hub_url: str
    manifest: Manifest
    names: list[str]
    master_key: bytes
    blob_keys: dict[str, bytes]
    runner: str | None
    """None if the client runs the tool itself."""
    version: Literal[1] = 1

    @property
    def task_id(self) -> str:
        return self.manifest.task_id

    def __repr__(self) -> str:
        return f"Job({self.task_id})"


class Spool:
    """Content-addressed ciphertext files, which let a job resume after its source files change."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def add_ciphertext(self, ciphertext: bytes) -> str:
        digest = compute_sha256(ciphertext)
        (self.path / digest).write_bytes(ciphertext)
        return digest

    def read_ciphertext(self, digest: str) -> bytes:
        with contextlib.suppress(FileNotFoundError):
            if compute_sha256(ciphertext := (self.path / digest).read_bytes()) == digest:
                return ciphertext
        raise CoveyError(
            f"The ciphertext {digest} is missing from both the spool and the hub.",
            code="ciphertext_missing",
            hint="Cancel the job and run it again.",
        )


class JobStore:
    """Stores each unfinished job in a directory of its own."""

    def __init__(self, state_directory: StateDirectory) -> None:
        self._path = ensure_sealed_directory(state_directory) / "jobs"
        self._path.mkdir(mode=0o700, exist_ok=True)

    @contextlib.contextmanager
    def create_draft(self) -> Iterator[Spool]:
        """Yield a temporary spool, which is deleted unless it is passed to `save_job`."""
        spool = Spool(Path(tempfile.mkdtemp(dir=self._path, prefix=".draft")))
        try:
            yield spool
        finally:
            shutil.rmtree(spool.path, ignore_errors=True)

    def save_job(self, job: Job, draft: Spool) -> None:
        replace_file(draft.path / "job.json", msgspec.json.encode(job))
        replace_path(draft.path, self.get_spool(job.task_id).path)

    def get_spool(self, task_id: str) -> Spool:
        if not _TASK_ID_PATTERN.fullmatch(task_id):
            raise CoveyError(f"{task_id!a} is not a job's id.", code="invalid_job_id", hint=_LIST_JOBS_HINT)
        return Spool(self._path / task_id)

    def load_job(self, task_id: str) -> Job:
        file = self.get_spool(task_id).path / "job.json"
        try:
            return msgspec.json.decode(file.read_bytes(), type=Job)
        except FileNotFoundError:
            raise CoveyError(
                f"There is no unfinished job {task_id}.", code="job_not_found", hint=_LIST_JOBS_HINT
            ) from None
        except ValueError as error:
            raise CoveyError(
                f"{file} cannot be read: {error}. It was not modified.", code="invalid_job_file"
            ) from None

    def list_unfinished(self) -> list[Job]:
        files = sorted(self._path.glob("[!.]*/job.json"), key=lambda file: file.stat().st_mtime)
        return [self.load_job(file.parent.name) for file in files]

    @contextlib.contextmanager
    def lock_job(self, task_id: str) -> Iterator[None]:
        """Lock `task_id` exclusively. Two clients would each reassign its keys to their own runner."""
        try:
            lock = FileLock(self.get_spool(task_id).path / "lock").acquire(blocking=False)
        except Timeout:
            raise CoveyError(
                f"Another process has locked the job {task_id}.",
                code="job_locked",
                hint="Stop that process first.",
            ) from None
        with lock:
            yield

    def delete_job(self, task_id: str) -> None:
        shutil.rmtree(self.get_spool(task_id).path)
