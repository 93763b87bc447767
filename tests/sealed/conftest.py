import asyncio
import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from covey.config.state_directory import StateDirectory
from covey.hubclient.client import HubClient
from covey.sealed.client import Publisher
from covey.sealed.identity import ensure_sealed_directory
from covey.sealed.sandbox import Limits, Sandbox
from tests.hub.harness import run_hub


@pytest.fixture(scope="session")
def engine_cache(tmp_path_factory):
    async def compile_once():
        async with Sandbox(cache_directory, Limits()):
            pass

    cache_directory = tmp_path_factory.mktemp("engine")
    asyncio.run(compile_once())
    return cache_directory


@pytest.fixture(scope="module")
def hub_server(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    with run_hub(root, f"sqlite:///{root}/hub.db") as server:
        yield server
        server.check_ledger()


@pytest.fixture
def owner(hub_server):
    return hub_server.create_user()


@pytest.fixture
def make_state_directory(tmp_path, engine_cache):
    def create_directory(name):
        directory = StateDirectory(tmp_path / name)
        shutil.copytree(engine_cache, ensure_sealed_directory(directory), dirs_exist_ok=True)
        return directory

    return create_directory


@pytest.fixture
def state_directory(make_state_directory):
    return make_state_directory("publisher")


@pytest.fixture
async def hub(hub_server, owner):
    async with HubClient(hub_server.url, owner.token) as hub:
        yield hub


@pytest.fixture
def publisher(hub, state_directory):
    return Publisher(hub, state_directory)


@pytest.fixture
def start_command(hub_server, owner, state_directory, tmp_path):
    """Return a function that starts `covey sealed ...`. The process is killed at teardown."""
    with contextlib.ExitStack() as stack:

        def start_process(
            *arguments, config_directory=state_directory, url=hub_server.url, token=owner.token
        ):
            settings = {
                "COVEY_CONFIG_DIR": config_directory.path,
                "COVEY_HUB_URL": url,
                "COVEY_HUB_TOKEN": token,
            }
            process = subprocess.Popen(
                [Path(sys.executable).with_name("covey"), "sealed", *arguments],
                env=os.environ | settings,
                cwd=tmp_path,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                encoding="utf-8",
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start_process
