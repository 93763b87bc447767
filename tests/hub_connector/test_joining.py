"""Joining a hub through the tunnel, consent to work, and revocation of access."""

import http.client
import json
import re

import pytest

from covey.errors import CoveyError
from covey.hubclient.runs import NewGoal
from covey.operations.hub import SearchMemory
from covey.operations.table import NextTask, ReleaseTask
from tests.hub_connector.harness import get_hub_credentials, get_hub_status, get_join_arguments
from tests.support.waiting import wait_until, wait_until_async

pytestmark = pytest.mark.anyio


def send_get_request(connection, path, **headers):
    connection.request("GET", path, headers=headers)
    response = connection.getresponse()
    body = response.read()
    return response.status, json.loads(body).get("error") if body.startswith(b"{") else None


async def test_peer_access_requires_sharing_pairing_and_authentication(hub_host, owner_client, machine):
    guest = machine("guest", transports="iroh")
    guest.run_command("join", re.search(r"p2pa1\.\S+", hub_host.run_command("invite").stdout)[0])
    assert "shares no hub" in guest.run_expecting_error("hub", "join", "HOST", "--token", "covey_join_0")
    *join_arguments, consent_flag = get_join_arguments(hub_host)
    assert "join token is unknown" in guest.run_expecting_error(
        "hub", "join", "host", "--token", "covey_join_0"
    )
    # This single-use token must be enough for every seat.
    guest.run_command(*join_arguments[:-1], hub_host.run_command("hub", "invite", "--uses", "1").stdout)

    goal = await owner_client.submit(NewGoal(title="For the willing", strategy="single"))
    with guest.open_client("eve", attach=True) as eve:
        eve.call(SearchMemory(query="anything"))
        assert eve.call(NextTask()).task is None
        guest.env["COVEY_WORKER"] = "1"
        assert "Only the user" in guest.run_expecting_error("hub", "join", "host", consent_flag)
        del guest.env["COVEY_WORKER"]
        guest.run_command("hub", "join", "host", consent_flag)
        assert eve.call(NextTask(wait_seconds=30)).task.task_id == goal.task_id
        eve.call(ReleaseTask(task_id=goal.task_id))
        guest.run_command("hub", "join", "host")

        async def has_no_worker():
            return (await owner_client.run(goal.task_id)).waiting_for

        await wait_until_async(has_no_worker)
        assert eve.call(NextTask()).task is None

        address, bearer = (
            get_hub_status(guest).url.removeprefix("http://"),
            f"Bearer {get_hub_credentials(hub_host)[1]}",
        )
        tunnel_connection = http.client.HTTPConnection(address, timeout=30)
        try:
            assert send_get_request(tunnel_connection, "/account") == (401, "node_secret_required")
            assert send_get_request(tunnel_connection, "/sign-in") == (200, None)
            assert send_get_request(
                tunnel_connection, "/account", authorization=bearer, origin=f"http://{address}"
            ) == (200, None)
            # The hub accepts any IP address as its host, so this rejection comes from the tunnel.
            assert send_get_request(
                tunnel_connection, "/account", authorization=bearer, host="192.0.2.1"
            ) == (403, "host_not_allowed")
            assert send_get_request(tunnel_connection, "/account", origin="http://example.test") == (
                403,
                "origin_not_allowed",
            )

            tunnel_connection.request(
                "GET", "/events/account?after=1000000", headers={"authorization": bearer}
            )
            events = tunnel_connection.getresponse()
            hub_host.run_command("peers", "remove", "guest")
            with pytest.raises(http.client.IncompleteRead):
                events.read()
            tunnel_connection.close()
            wait_until(lambda: not guest.get_status().peers[0].connected)
            assert send_get_request(tunnel_connection, "/account", authorization=bearer) == (
                502,
                "not_linked",
            )
        finally:
            tunnel_connection.close()

        await owner_client.cancel(goal.task_id)
        guest.run_command("hub", "leave")
        with pytest.raises(CoveyError, match="No hub is joined"):
            eve.call(SearchMemory(query="anything"))
    assert not (guest.path / "hub.json").exists()
