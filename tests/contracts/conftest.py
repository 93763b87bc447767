import contextlib
import io
import subprocess
import tarfile

import pytest

from tests.contracts.installation import RELEASE_COMMIT, REPOSITORY_ROOT, Installation
from tests.hub.conftest import database, postgres_url  # noqa: F401
from tests.support.programs import require_program, skip_missing


@pytest.fixture(scope="session")
def release_source(tmp_path_factory):
    """The `src` directory of the release commit."""
    command = [require_program("git"), "archive", RELEASE_COMMIT, "src"]
    process = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, timeout=60)
    if process.returncode:
        skip_missing(f"the release commit {RELEASE_COMMIT}")
    output_directory = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(process.stdout)) as archive:
        archive.extractall(output_directory, filter="data")
    return output_directory / "src"


@pytest.fixture
def create_installation(release_source, tmp_path):
    """Return a factory of `Installation`. Those with the same `label` share a state directory."""
    source_directories = {"release": release_source, "current": REPOSITORY_ROOT / "src"}
    with contextlib.ExitStack() as stack:

        def create_installation(version, label, **settings):
            installation = Installation(source_directories[version], tmp_path / label, **settings)
            return stack.enter_context(contextlib.closing(installation))

        yield create_installation
