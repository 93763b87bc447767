"""`covey sealed`: run a tool on files that neither the hub nor its workers can read.

The modules that do the work are imported inside each command, since they need the sealed extra.
"""

import contextlib
import importlib.util
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from covey.cli.output import print_data, print_fields, print_line, print_table
from covey.config.extras import make_missing_extra_error
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.system.sandbox import disable_core_dumps

if TYPE_CHECKING:
    from covey.hubclient.client import HubClient


_EXTRA_MODULES = ("cryptography", "quickjs_rs", "wasmtime")
_FILE = click.Path(exists=True, dir_okay=False)

runner_option = click.option(
    "--runner", metavar="FINGERPRINT", help="The runner to trust.  [default: one started for this run]"
)


def add_hub_options(command: Callable[..., Any]) -> Callable[..., Any]:
    url = click.option(
        "--hub", "url", metavar="URL", envvar="COVEY_HUB_URL", help="[default: the joined hub]"
    )
    token = click.option(
        "--token", envvar="COVEY_HUB_TOKEN", help="The token for --hub. Prefer the COVEY_HUB_TOKEN variable."
    )
    return url(token(command))


@click.group("sealed")
def sealed_group() -> None:
    """Run a tool on files that neither the hub nor its workers can read."""
    if not all(map(importlib.util.find_spec, _EXTRA_MODULES)):
        raise make_missing_extra_error("Sealed compute", "sealed")
    disable_core_dumps()


@sealed_group.command("run")
@click.argument("tool", type=_FILE)
@click.argument("files", nargs=-1, required=True, type=_FILE)
@runner_option
@click.option(
    "--patience",
    type=click.FloatRange(0),
    default=3,
    metavar="SECONDS",
    show_default=True,
    help="How long to wait for workers before this client triggers the runs itself.",
)
@add_hub_options
def run_tool(
    tool: str, files: tuple[str, ...], runner: str | None, patience: float, url: str | None, token: str | None
) -> int:
    """Run TOOL, JavaScript that defines run(input), on each of FILES.

    Prints a line of JSON for each file, in order, and exits with 1 if any of them failed.
    """
    from covey.cli.commands.sealed.progress import follow_job
    from covey.sealed.client import Publisher

    try:
        source = Path(tool).read_bytes().decode()
    except UnicodeDecodeError:
        raise CoveyError(f"{tool} is not UTF-8 text. Save it as UTF-8.") from None

    async def submit_and_follow(hub: HubClient) -> int:
        publisher = Publisher(hub, worker_timeout=patience)
        return await follow_job(
            publisher, await publisher.submit(source, [(f, Path(f)) for f in files], runner)
        )

    return _run_with_hub(url, token, submit_and_follow)


@sealed_group.command("resume")
@click.argument("job_id", metavar="JOB")
@add_hub_options
def resume_job(job_id: str, url: str | None, token: str | None) -> int:
    """Resume an interrupted job, and print all of its results."""
    from covey.cli.commands.sealed.progress import follow_job
    from covey.sealed.client import Publisher
    from covey.sealed.job_store import JobStore

    job = JobStore(StateDirectory.from_environment()).load_job(job_id)
    return _run_with_hub(url, token, lambda hub: follow_job(Publisher(hub), job))


@sealed_group.command("cancel")
@click.argument("job_id", metavar="JOB")
@add_hub_options
def cancel_job(job_id: str, url: str | None, token: str | None) -> None:
    """Cancel an interrupted job, and delete its key."""
    from covey.sealed.client import Publisher
    from covey.sealed.job_store import JobStore

    job = JobStore(StateDirectory.from_environment()).load_job(job_id)
    _run_with_hub(url, token, lambda hub: Publisher(hub).cancel_job(job))
    print_line(f"Cancelled {job_id}.")


@sealed_group.command("jobs")
def list_jobs() -> None:
    """List the unfinished jobs."""
    from covey.sealed.job_store import JobStore

    jobs = JobStore(StateDirectory.from_environment()).list_unfinished()
    if not jobs:
        print_line("No unfinished jobs.")
        return
    rows = [[job.task_id, str(len(job.names)), job.names[0], job.hub_url] for job in jobs]
    print_table([["JOB", "FILES", "FIRST", "HUB"], *rows])


@sealed_group.command(name="runner")
@click.option(
    "--publisher",
    "others",
    metavar="FINGERPRINT",
    multiple=True,
    help="Also accept jobs from this publisher.",
)
@click.option(
    "--at-once",
    type=click.IntRange(1, 10),
    default=10,
    show_default=True,
    help="The maximum number of concurrent runs.",
)
@click.option(
    "--seconds", type=click.IntRange(1, 300), default=300, show_default=True, help="The timeout for each run."
)
@add_hub_options
def serve_runner(
    others: tuple[str, ...], at_once: int, seconds: int, url: str | None, token: str | None
) -> None:
    """Run sealed tools for this machine's publisher, and for those named, until interrupted."""
    from covey.sealed import identity
    from covey.sealed.runner import Runner
    from covey.sealed.sandbox import Limits, Sandbox

    state_directory = StateDirectory.from_environment()
    publishers = {identity.compute_fingerprint(identity.load_publisher_key(state_directory))}
    publishers.update(map(identity.parse_fingerprint, others))

    async def register_and_serve(hub: HubClient) -> None:
        async with Sandbox(
            identity.ensure_sealed_directory(state_directory), Limits(seconds, max_concurrency=at_once)
        ) as sandbox:
            runner = Runner(hub, identity.load_runner_key(state_directory), publishers, sandbox, listed=True)
            await runner.register_key()
            print_line(f"Serving {hub.url}. Publishers name this runner with:")
            print_line(f"  --runner {runner.fingerprint}")
            await runner.serve_forever()

    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("covey.sealed").setLevel(logging.INFO)
    with contextlib.suppress(KeyboardInterrupt):
        _run_with_hub(url, token, register_and_serve)


@sealed_group.command(name="id")
def show_id() -> None:
    """Print this machine's fingerprints, as a publisher and as a runner."""
    from covey.sealed.identity import compute_fingerprint, load_publisher_key, load_runner_key

    state_directory = StateDirectory.from_environment()
    print_fields(
        {
            "publisher": compute_fingerprint(load_publisher_key(state_directory)),
            "runner": compute_fingerprint(load_runner_key(state_directory)),
        }
    )


@sealed_group.command("templates")
@click.argument("name", required=False)
@add_hub_options
def show_templates(name: str | None, url: str | None, token: str | None) -> None:
    """List the hub's tool templates, or print the source of one."""
    from covey.hubclient.sealed import ToolTemplates

    route = "GET /a2a/privacy/tool/templates"
    templates = {
        t.name: t
        for t in _run_with_hub(url, token, lambda hub: hub.call(route, None, ToolTemplates)).templates
    }
    if name is None:
        print_table([["NAME", "WHAT IT GIVES"], *([t.name, t.description] for t in templates.values())])
    elif name in templates:
        print_data(templates[name].source.rstrip())
    else:
        raise CoveyError(f"The hub has no template {name}. It has: {', '.join(templates)}.")


@sealed_group.command("page")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="[default: a free one]")
@runner_option
@add_hub_options
def serve_page(port: int, runner: str | None, url: str | None, token: str | None) -> None:
    """Serve a web page on loopback that encrypts jobs in the browser."""
    from covey.sealed.identity import parse_fingerprint
    from covey.sealed.page.server import PageServer

    _run_with_hub(url, token, lambda hub: hub.call("GET /a2a/privacy/runners", None, dict))
    runner_fingerprint = None if runner is None else parse_fingerprint(runner)
    with PageServer(
        lambda: _create_hub_client(url, token), StateDirectory.from_environment(), runner_fingerprint, port
    ) as server:
        print_line(f"Open {server.url}")
        with contextlib.suppress(KeyboardInterrupt):
            server.serve_forever()


def _create_hub_client(url: str | None, token: str | None) -> HubClient:
    from covey.hubclient.client import HubClient

    if url and token:
        return HubClient(url, token)
    if url or token:
        raise CoveyError("Give both a hub's URL and a token for it, or neither to use the joined hub.")
    from covey.cli.commands.hub.membership import get_hub_credentials

    return HubClient(*get_hub_credentials())


def _run_with_hub[Result](
    url: str | None, token: str | None, action: Callable[[HubClient], Awaitable[Result]]
) -> Result:
    import asyncio

    async def run_action(hub: HubClient) -> Result:
        async with hub:
            return await action(hub)

    return asyncio.run(run_action(_create_hub_client(url, token)))
