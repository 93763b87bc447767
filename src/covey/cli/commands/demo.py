"""`covey demo`."""

import click

from covey.cli.output import print_line


@click.command("demo")
@click.option("--nodes", is_flag=True, help="Watch three nodes share a backlog and survive a crash instead.")
@click.option(
    "--swarm",
    is_flag=True,
    help="Watch three nodes plan, build, review and merge a change to a repository instead.",
)
def run_demo(nodes: bool, swarm: bool) -> None:
    """Watch scripted agents take a backlog on a real git repository to a passing branch."""
    from covey.demo.backlog import run_backlog_demo
    from covey.demo.delivery import run_delivery_demo
    from covey.demo.swarm import run_swarm_demo

    if nodes and swarm:
        raise click.UsageError("--nodes cannot go with --swarm.")
    (run_backlog_demo if nodes else run_swarm_demo if swarm else run_delivery_demo)(print_line)
