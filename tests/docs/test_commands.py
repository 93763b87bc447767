"""Runs the documented commands verbatim. Each test unpacks all of its blocks, so a new block fails it."""

import itertools
import json
import re
import shlex
import textwrap
import tomllib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import click
import httpx2
import pytest

from covey.cli.main import root_group
from covey.hub.hooks import Blocked
from covey.hub_connector.membership import read_membership
from covey.project.config import read_config
from tests.docs.blocks import (
    FENCED_BLOCK,
    PAGES,
    SKIPPED_BLOCKS,
    get_data_block,
    list_quoted_commands,
    list_runnable_blocks,
)
from tests.docs.shell import ShellMachine, find_free_port
from tests.support.programs import require_program
from tests.support.repositories import commit_files, run_git
from tests.support.waiting import wait_until
from tests.support.workers import create_agent

COVERED_PAGES = set()


def parametrize_blocks(*pages):
    COVERED_PAGES.update(pages)
    blocks = [block for page in pages for block in list_runnable_blocks(page)]
    return pytest.mark.parametrize("blocks", [blocks], ids=["+".join(pages)])


@pytest.fixture
def shell_machines(tmp_path):
    require_program("jq")
    created = ShellMachine(tmp_path, "laptop"), ShellMachine(tmp_path, "desktop")
    yield created
    for shell_machine in created:
        shell_machine.stop_background_processes()
        shell_machine.stop_node()


def extract_commands(transcript):
    return re.findall(r"^\w*\$ (.*)", transcript, flags=re.M)


@parametrize_blocks("quickstart.md", "network.md", "swarm.md", "hub-client.md")
def test_quickstart_through_two_machine_swarm(shell_machines, blocks):
    attach, backlog, work, pair, swarm, undo, pair_again, swarm_again, join_hub, client = blocks
    laptop, desktop = shell_machines
    assert re.search("ok +Claude Code.*ok +Codex", laptop.run_block(attach), flags=re.S)
    assert "1 ready" in laptop.run_block(backlog)
    assert "Did Build the API after Did Design the schema" in laptop.run_block(work)

    invite, join, listing = extract_commands(pair)
    assert extract_commands(pair_again) == [invite, join]
    token = re.search(r"p2pa1\S+", laptop.run_block(invite))[0]
    assert "Paired and linked" in desktop.run_block(re.sub(r"p2pa1\S+", token, join))
    wait_until(lambda: "Did Write the guide" in desktop.run_block(listing))

    assert swarm_again == f"pip install '.[hub]'\n{swarm}"
    laptop.write_files({"reports/may.txt": "up", "reports/june.txt": "down"})
    assert laptop.run_block(swarm, stdin="y\ny\n").endswith("DOWN and UP\n")
    assert [path.read_text() for path in laptop.cwd.glob("swarm-*/reports/may.summary")] == ["UP"]

    membership = read_membership(laptop.state_directory)
    laptop.env |= {"HUB": membership.url, "TOKEN": membership.token}
    assert laptop.run_python(client) == "A and B\n"

    line = re.search("covey hub join .*", laptop.run_block("covey hub share"))[0]
    desktop.run_block(re.sub(r"covey hub join \w+ --token \S+ --work", line, join_hub))
    wait_until(lambda: json.loads(desktop.run_block("covey hub status --json")).get("seats"))

    laptop.stop_background_processes()
    assert "restarted the node" in laptop.run_block("covey config set bounty_days 3"), (
        "its hub needs the setting"
    )
    laptop.run_block(undo)
    assert {path.name for path in laptop.home.glob(".*/*") if ".covey" not in path.parts} == set()
    assert laptop.get_status() is None


@parametrize_blocks("transcripts.md", "usage.md")
def test_transcript_and_usage_commands(shell_machines, blocks):
    transcript, usage = blocks
    laptop, _ = shell_machines
    assert "agent   Did Write a greeting" in laptop.run_block(transcript)
    assert re.search("claude +2 +unknown", laptop.run_block(usage))


@parametrize_blocks("README.md", "clients.md", "commands.md", "watching.md", "workers.md", "export.md")
def test_single_node_commands(shell_machines, blocks):
    deliver, first, swarm, connect, commands, report, steer, doctor, workers, export = blocks
    assert deliver in list_runnable_blocks("delivery.md"), "whose test runs it"
    assert swarm in list_runnable_blocks("quickstart.md"), "whose test runs it"
    laptop, _ = shell_machines
    assert laptop.run_block(*extract_commands(connect)) == connect.partition("\n")[2].replace(
        "/home/ada", str(laptop.home)
    )
    assert "Port the auth module" in laptop.run_block(first)
    assert "No problems found" in laptop.run_block(*extract_commands(doctor))

    laptop.write_files(
        {
            "brief.md": "REST",
            "priorities.md": "Tests first",
            "plan.md": get_data_block("task-files.md", "markdown"),
        }
    )
    assert "Tests first" in laptop.run_block(steer)

    with create_agent(laptop, "reviewer", capabilities="sql") as reviewer, ThreadPoolExecutor() as pool:

        def act_as_reviewer():
            (question,) = reviewer.inbox(wait=30)
            reviewer.reply(question, "It is final.")
            reviewer.say("Over to you.", to="human")
            reviewer.complete("schema", "Two tables")

        future = pool.submit(act_as_reviewer)
        assert re.search("It is final.*Over to you", laptop.run_block(commands), flags=re.S)
        future.result()

    laptop.run_block(workers)
    assert "covey/write-the-routes" in run_git(laptop.cwd, "branch")
    assert "Write the routes" in laptop.run_block(report)
    assert "Did Write the routes after Two tables" in laptop.run_block(export)


@parametrize_blocks("delivery.md")
def test_delivery_commands(shell_machines, blocks):
    (deliver,) = blocks
    laptop, _ = shell_machines
    require_program("make")
    commit_files(laptop.cwd, {"Makefile": "test:\n\ttrue\n", "plan.md": "- [ ] Add the API\n"})
    assert re.search("done .*Add the API .*check passed", laptop.run_block(deliver, stdin="y\n"))
    (laptop.cwd / "covey.toml").write_text(get_data_block("delivery.md", "toml"))
    assert read_config(laptop.cwd / "covey.toml").setup == "npm ci"


@parametrize_blocks("mcp-http.md", "hyperswarm.md")
def test_http_and_dht_settings(shell_machines, blocks):
    http, dht = blocks
    laptop, _ = shell_machines
    laptop.run_block(dht)
    assert "dht.example.org:49737" in (laptop.path / "config.json").read_text()
    laptop.run_command("config", "unset", "dht_bootstrap")
    port = find_free_port()
    token = laptop.run_block(http.replace("7411", port)).split()[-1]
    entry = json.loads(get_data_block("mcp-http.md", "json").replace("TOKEN", token))["mcpServers"]["covey"]
    url = entry["url"].replace("7411", port).replace("/home/ada", str(laptop.home))
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}
    request = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}
    headers = entry["headers"] | {"Accept": "application/json, text/event-stream"}
    assert httpx2.post(url, json=request, headers=headers, trust_env=False).status_code == 200
    assert laptop.get_status().seats == ["reviewer"]


@parametrize_blocks("hub.md", "sealed.md", "operations.md")
def test_standalone_hub_commands(shell_machines, blocks):
    serve, bounty, _hook, sealed, publisher, remote_runner, backups = blocks
    laptop, other = shell_machines
    laptop.env["COVEY_HUB_PORT"] = port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    laptop.run_block(serve)
    replies = laptop.run_block(bounty.replace("7420", port) + 'echo; echo "$ADMIN"')
    assert '"error"' not in replies
    token = replies.split()[-1]

    for shell_machine in shell_machines:
        shell_machine.env |= {"COVEY_HUB_URL": url, "COVEY_HUB_TOKEN": token}
    laptop.write_files({"data/a.csv": "n\n1\n2\n", "b.csv": "n\n7\n"})
    laptop.run_block(sealed)
    assert (laptop.cwd / "results.jsonl").read_text() == get_data_block("sealed.md", "json").splitlines(
        keepends=True
    )[0]
    preamble = f"import asyncio\nfrom pathlib import Path\nurl, token = {url!r}, {token!r}\n"
    preamble += "tool_source = 'function run(text) { return text.length }'\nasync def main():\n"
    assert (
        laptop.run_python(f"{preamble}{textwrap.indent(publisher, ' ')}asyncio.run(main())") == "a 3\nb 4\n"
    )
    identify, runner, run = remote_runner.splitlines()
    publisher_fingerprint = re.search("[0-9a-f]{16,}", laptop.run_block(identify))[0]
    runner_fingerprint = re.search(
        "[0-9a-f]{16,}", other.run_block(runner.replace("PUBLISHER", publisher_fingerprint))
    )[0]
    assert '"sum":7' in laptop.run_block(run.replace("RUNNER", runner_fingerprint))

    back_up, restore, replace = backups.splitlines()
    laptop.run_block(f"{back_up}\n{replace}")
    assert "Restored" in other.run_block(restore.replace("hub.zip", str(laptop.cwd / "hub.zip")))


def test_example_hook_blocks_large_bounties():
    exec(get_data_block("hub.md", "python"), names := {})
    hook = names["NoBigQuestions"]()
    hook.before_tool_call(SimpleNamespace(tool="ask", input={"amount": 50}))
    with pytest.raises(Blocked):
        hook.before_tool_call(SimpleNamespace(tool="ask", input={"amount": 51}))


def test_every_block_is_run_or_skipped():
    assert {page for page in PAGES if list_runnable_blocks(page)} == COVERED_PAGES
    for page, phrase in SKIPPED_BLOCKS:
        assert sum(phrase in code for _, code in FENCED_BLOCK.findall(PAGES[page].read_text("utf-8"))) == 1, (
            phrase
        )


def find_unknown_argument(words):
    """Return the first of `words` that is in the position of a subcommand or option but is not one."""
    command, context = root_group, click.Context(root_group)
    words = iter(words)
    for word in itertools.takewhile(lambda word: word != "--", words):
        options = {name: p for p in command.get_params(context) for name in p.opts + p.secondary_opts}
        if re.match("--?[a-z]", word):
            if word not in options:
                return word
            if not options[word].is_flag:
                next(words, None)
        elif isinstance(command, click.Group) and word.islower():
            choices = [command.get_command(context, name) for name in re.split(r"\\?\|", word)]
            if None in choices:
                return word
            command = choices[0]
    return None


@pytest.mark.parametrize("page", PAGES)
def test_quoted_commands_and_extras_exist(page):
    for line in list_quoted_commands(page):
        assert find_unknown_argument(shlex.split(re.sub(r"[][]", "", line))) is None, line
    project = tomllib.loads(PAGES["README.md"].with_name("pyproject.toml").read_text("utf-8"))["project"]
    for extras in re.findall(r"'\.\[(.*?)\]'", PAGES[page].read_text("utf-8")):
        assert set(extras.split(",")) <= set(project["optional-dependencies"])


def test_unknown_argument_is_detected():
    lines = "task ad x", "--space a hub serve --prot 1", "doc link|cut", "work -j 2 -- claude --any"
    assert [find_unknown_argument(line.split()) for line in lines] == ["ad", "--prot", "link|cut", None]


def test_readme_links_every_page():
    index = PAGES["README.md"].read_text("utf-8").partition("## Docs")[2]
    linked = re.findall(r"\]\((?:docs/\w+/)?(.*?)\)", index)
    unlisted = set(PAGES) - {"README.md", *linked}
    assert {page for page in unlisted if not page.startswith("modes/")} == set()
