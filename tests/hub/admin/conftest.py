import shutil

import pytest
from click.testing import CliRunner

from covey.cli.commands.hub.admin import hub_group
from tests.hub.services import S3
from tests.support.programs import skip_missing


@pytest.fixture(scope="session", autouse=True)
def s3_process(request, tmp_path_factory):
    """SeaweedFS is unavailable for its first 15 s, so it is started before the tests that precede its own."""
    if not (shutil.which("weed") and any("s3" in test.fixturenames for test in request.session.items)):
        yield None
        return
    server = S3(tmp_path_factory.mktemp("s3"))
    server.spawn_process()
    yield server
    server.kill()


@pytest.fixture
def s3(s3_process, monkeypatch):
    server = s3_process or skip_missing("SeaweedFS")
    server.wait_until_up()
    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)
    return server


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    """Run `covey hub ...` in this process, with `tmp_path` as the state directory, and return its output."""
    monkeypatch.setenv("COVEY_CONFIG_DIR", str(tmp_path))
    return lambda *arguments: (
        CliRunner().invoke(hub_group, list(map(str, arguments)), catch_exceptions=False).output
    )
