"""`covey agents`."""

from tests.support import cli_runner as support

cli_runner, cli_machine = support.cli_runner, support.cli_machine


def test_agents_are_listed_with_their_leases(cli_runner):
    assert cli_runner("agents").startswith("No agents yet")
    cli_runner.create_agent("gone", role="writer").close()
    with cli_runner.create_agent("ann", role="coder", capabilities=["go", "sql"]) as ann:
        ann.claim("deploy")
        rows = [line.rpartition("/")[2].split() for line in cli_runner("agents").splitlines()[1:]]
        assert rows == [["ann", "coder", "idle", "go,sql", "deploy"], ["gone", "writer", "away"]]
        assert [agent["address"] for agent in cli_runner.run_json("agents", "--can", "sql")] == [ann.address]
