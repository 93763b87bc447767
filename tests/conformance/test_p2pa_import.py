"""Importing a directory written by P2PA 0.9 gives the values that P2PA loads from it."""

import json

import pytest

from covey.config.endpoint import DATABASE_FILE
from covey.config.peers import initialize_node, read_peers
from covey.config.state_directory import StateDirectory
from covey.node.storage.database import Store
from covey.node.transfer.importer import import_p2pa_directory
from covey.node.transfer.offline import create_offline_node
from covey.node.transfer.p2pa_reader import read_p2pa_directory
from covey.protocol.hlc import format_iso
from tests.support.vectors import DATA_DIRECTORY, VECTORS

EXPECTED_STATE = VECTORS["home"]


@pytest.fixture
def imported_directory(tmp_path):
    import_p2pa_directory(
        imported_directory := StateDirectory(tmp_path),
        read_p2pa_directory(DATA_DIRECTORY / "p2pa-home"),
        EXPECTED_STATE["now"],
    )
    return imported_directory


@pytest.mark.anyio
async def test_imported_state_matches_p2pa(imported_directory):
    identity, settings = initialize_node(imported_directory)
    store = Store.open(imported_directory.get_path(DATABASE_FILE))
    node = create_offline_node(store, identity, lambda: EXPECTED_STATE["now"])
    loaded = {
        "now": node.now(),
        "public_key": node.identity.public_key,
        "label": identity.label,
        "topic": settings.topic,
        "auth": settings.auth,
        "peers": [peer.pubkey for peer in read_peers(imported_directory)],
        "document": {key: json.loads(text) for key, text in node.state.document.items()},
        "state_digest": node.state.document.get_digest(),
        "claims_digest": node.tasks.leases.compute_digest(),
        "tasks_digest": node.tasks.backlog.get_digest(),
        "holders": {lease.task_id: str(lease.holder) for lease in node.tasks.leases.list_active()},
        "task_ids": sorted(node.tasks.backlog.recent),
        "outbox": {
            "pending": node.agents.outbox.count_pending(),
            "oldestPending": format_iso(node.agents.outbox.get_oldest_timestamp()),
            "seenIds": node.agents.inbox.count_received_ids(node.identity.public_key),
            "dropped": node.agents.outbox.count_dropped(),
        },
    }
    store.close()
    assert loaded == EXPECTED_STATE
