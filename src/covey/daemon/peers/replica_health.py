"""Reports duplicated identities in the node's status, and compares replicas on request."""

import asyncio
import functools
from collections.abc import Iterator

from covey.daemon.context import ServiceContext
from covey.node.node import Node
from covey.node.replication.comparison import find_differing_parts, request_full_resync
from covey.node.replication.covey_session import CoveySession
from covey.operations.admin import DUPLICATE_IDENTITY_HINT, CompareReplicas, ReplicaComparison


def start_replica_health_service(context: ServiceContext) -> None:
    context.admin.problem_sources.append(functools.partial(_iter_duplicate_problems, context.node))
    context.operations.register_handler(CompareReplicas, lambda _: compare_replicas(context.node))


async def compare_replicas(node: Node) -> list[ReplicaComparison]:
    async def compare_with_peer(session: CoveySession, label: str) -> ReplicaComparison:
        if differing_parts := await find_differing_parts(session):
            request_full_resync(session, node.store)
        return ReplicaComparison(label=label, differing_parts=differing_parts)

    sessions = node.replication.peer_manager.sessions
    return await asyncio.gather(
        *(
            compare_with_peer(session, peer.label)
            for key, peer in node.peers.reachable.items()
            if isinstance(session := sessions.get(key), CoveySession)
        )
    )


def _iter_duplicate_problems(node: Node) -> Iterator[str]:
    duplicates = node.replication.peer_manager.duplicates
    names = [peer.label for key, peer in node.peers.reachable.items() if duplicates.is_peer_duplicated(key)]
    for name in ["this node"] * duplicates.is_own_identity_duplicated + names:
        yield (
            f"Two running nodes have the identity of {name}, since a state directory was copied. "
            f"Peers accept only the first. {DUPLICATE_IDENTITY_HINT}"
        )
