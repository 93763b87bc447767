"""Checks that connected peers hold the same values, tasks and results as this node."""

from collections.abc import Iterator

from covey.cli.commands.doctor.models import Finding
from covey.client.rpc import RpcClient
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.operations.admin import CompareReplicas

_TIMEOUT_SECONDS = 30


def check_replicas(state_directory: StateDirectory) -> Iterator[Finding]:
    try:
        with RpcClient(state_directory, start_node=False) as client:
            comparisons = client.call(CompareReplicas(), _TIMEOUT_SECONDS)
    except (CoveyError, OSError) as error:
        yield Finding("problem", "replicas", f"They could not be compared: {error}")
        return
    for comparison in comparisons:
        name, parts = comparison.label, comparison.differing_parts
        if parts is None:
            message = "Not compared: it is still changing, or its node runs an older Covey."
            yield Finding("note", f"replica on {name}", message)
        elif parts:
            fixes = (
                f"This node is now fetching whatever it lacks from {name}. "
                f"Run `covey doctor` on {name} for the other direction, then here again.",
                "If they still differ, one node rejects the other's writes: see `covey log` there.",
            )
            message = f"Its {' and '.join(parts)} differ from this node's."
            yield Finding("problem", f"replica on {name}", message, fixes)
        else:
            yield Finding("ok", f"replica on {name}", "the same values, tasks and results")
