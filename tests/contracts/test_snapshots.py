"""Public and stored contracts. Renaming or moving internal Python code must not change a snapshot.

After an intended change, regenerate them with `UPDATE_SNAPSHOTS=1 bin/test tests/contracts`.
"""

import contextlib
import importlib
import inspect
import pkgutil
import re
import sqlite3
import typing

import click
import msgspec
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from covey.cli.commands.config import SETTINGS_GROUPS
from covey.cli.main import root_group
from covey.config.peers import Peer, SavedIdentity
from covey.daemon.mcp.server import EVENT_URIS
from covey.daemon.peers.invite_store import _SavedInvites
from covey.daemon.rpc.connection import ClientHello
from covey.gdocs.steering import _Attestation
from covey.hub.admin.archive import _Manifest as BackupManifest
from covey.hub.admin.relay import _Message as PubSubMessage
from covey.hub.api.openapi import build_document
from covey.hub.api.routes.mailbox import OUTBOUND_OPERATIONS
from covey.hub.db.engine import Database
from covey.hub.db.repository import metadata
from covey.hub.modes.registry import MODES, REPOSITORY_MODES
from covey.hub.runs.liveness import _LivenessCheck
from covey.hub.server.routes import ROUTES
from covey.hub.server.timers import TIMERS
from covey.hub_connector.assignment_store import LocalAssignment
from covey.hub_connector.membership import Membership
from covey.hubclient.assets import Capsule, EvolutionEvent, Gene
from covey.hubclient.sealed import Manifest as SealedManifest
from covey.node.agents.seats import Seat
from covey.node.replication.address_book import AddressRecord
from covey.node.reservations.index import ReservationRecord
from covey.node.state.journal import JournalEntry
from covey.node.storage.migrations import MIGRATIONS
from covey.node.tasks.lease_manager import LocalLease
from covey.node.tasks.models import LateResult, TaskSpec
from covey.node.tasks.results import ResultManifest
from covey.node.team_file import SavedTeam
from covey.operations.base import Operation
from covey.operations.gdocs import TOOLS as DOCUMENT_TOOLS
from covey.operations.hub import TOOLS as HUB_TOOLS
from covey.operations.mcp import build_tool_list
from covey.operations.rpc import Request, Response
from covey.protocol.admission import AdmissionAccepted, AdmissionRejected, AdmissionRequest
from covey.protocol.frames import Frame
from covey.protocol.invites import Ticket
from covey.protocol.ops import Op
from covey.protocol.presence import PresenceRecord
from covey.protocol.team import Statement
from covey.protocol.usage import AttemptRecord
from covey.sealed.job_store import Job as SavedSealedJob
from covey.sealed.manifest import _KeyGrant, _ResultHeader
from covey.worker.transcript.entries import Entry as TranscriptEntry
from covey.worker.transcript.entries import Header as TranscriptHeader
from tests.contracts.snapshot import assert_matches_snapshot, format_json, format_types, format_value

SERIALIZED_STRUCTS = {
    "op": Op,
    "record/presence": PresenceRecord,
    "record/address": AddressRecord,
    "record/file_reservation": ReservationRecord,
    "record/task_spec": TaskSpec,
    "record/late_result": LateResult,
    "record/result_manifest": ResultManifest,
    "record/team_statement": Statement,
    "record/steering_attestation": _Attestation,
    "record/attempt_usage": AttemptRecord,
    "admission/request": AdmissionRequest,
    "admission/acceptance": AdmissionAccepted,
    "admission/rejection": AdmissionRejected,
    "invite/ticket": Ticket,
    "socket/hello": ClientHello,
    "socket/request": Request,
    "socket/response": Response,
    "node_table/journal": JournalEntry,
    "node_table/seats": Seat,
    "node_table/holds": LocalLease,
    "node_table/hub_work": LocalAssignment,
    "file/identity": SavedIdentity,
    "file/config_peer": Peer,
    "file/team": SavedTeam,
    "file/invites": _SavedInvites,
    "file/hub": Membership,
    "file/transcript_header": TranscriptHeader,
    "file/transcript_entry": TranscriptEntry,
    "file/sealed_job": SavedSealedJob,
    "sealed/manifest": SealedManifest,
    "sealed/grant": _KeyGrant,
    "sealed/result_header": _ResultHeader,
    "asset/gene": Gene,
    "asset/capsule": Capsule,
    "asset/evolution_event": EvolutionEvent,
    "hub/backup_manifest": BackupManifest,
    "hub/pubsub_message": PubSubMessage,
    "hub/liveness_job": _LivenessCheck,
}

# These are strings so that a refactoring tool does not update them.
PUBLIC_OBJECTS = [
    "covey:Agent",
    "covey:CoveyError",
    "covey:NodeGone",
    "covey.hub.hooks:Blocked",
    "covey.hub.hooks:Hook",
    "covey.hub.hooks:ToolCall",
    "covey.hubclient.client:HubClient",
    "covey.hubclient.client:HubRefusal",
    "covey.hubclient.client:HubUnreachable",
    "covey.hubclient.client:segment",
    "covey.hubclient.prompts:prompt",
    "covey.sealed.client:Publisher",
]


def import_submodules(package_name):
    package = importlib.import_module(package_name)
    names = [module.name for module in pkgutil.walk_packages(package.__path__, f"{package_name}.")]
    return [importlib.import_module(name) for name in names if ".migrations" not in name]


@pytest.fixture
def hub_connection(database):
    import_submodules("covey.hub")
    with contextlib.closing(Database(database)) as hub_database:
        hub_database.prepare("create")
        with hub_database.begin_transaction(write=False) as connection:
            yield connection


def test_openapi_document():
    document = build_document(ROUTES.values())
    del document["info"]["version"]
    assert_matches_snapshot("openapi.json", format_json(document))


def test_hub_stored_names():
    names = {
        "job_kinds": sorted(TIMERS.handlers),
        "mailbox_operations": OUTBOUND_OPERATIONS,
        "route_access": {name: route.access.name for name, route in ROUTES.items()},
    }
    assert_matches_snapshot("hub_names.json", format_json(names))


def test_mcp_tools():
    required_names = {tool["name"] for tool in build_tool_list()}
    tools = {
        tool["name"]: {
            "description": tool["description"],
            "inputSchema": tool["inputSchema"],
            "optional": tool["name"] not in required_names,
        }
        for tool in build_tool_list(*DOCUMENT_TOOLS, *HUB_TOOLS)
    }
    assert_matches_snapshot("mcp.json", format_json({"resources": EVENT_URIS, "tools": tools}))


def test_socket_operations():
    import_submodules("covey.operations")
    operations = [cls for cls in Operation.__subclasses__() if cls.__module__.startswith("covey.")]
    assert len({operation.get_name() for operation in operations}) == len(operations)
    lines = []
    for operation in sorted(operations, key=lambda operation: operation.get_name()):
        name = operation.get_name()
        lines += format_types({f"{name}/arguments": operation, f"{name}/result": operation.get_result_type()})
    assert_matches_snapshot("operations.txt", lines)


def test_node_sql_schema():
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        for migration in MIGRATIONS:
            connection.executescript(migration)
        rows = connection.execute("SELECT sql FROM sqlite_schema WHERE sql NOT NULL ORDER BY tbl_name, name")
        statements = [" ".join(re.sub(r"--.*", "", sql).split()) + ";" for (sql,) in rows]
    assert_matches_snapshot("node_schema.sql", [f"PRAGMA user_version = {len(MIGRATIONS)};", *statements])


def test_hub_sql_schema(hub_connection):
    inspector, lines = sa.inspect(hub_connection), []
    for table in sorted(inspector.get_table_names()):
        for column in inspector.get_columns(table):
            lines.append(
                f"{table}.{column['name']}: {column['type']}{' NOT NULL' * (not column['nullable'])}"
            )
        key_columns = inspector.get_pk_constraint(table)["constrained_columns"]
        lines.append(f"{table}: PRIMARY KEY ({', '.join(key_columns)})")
        for index in sorted(inspector.get_indexes(table), key=lambda index: index["name"]):
            condition = index.get("dialect_options", {}).get(f"{hub_connection.dialect.name}_where")
            lines.append(
                f"{table}: {'UNIQUE ' * index['unique']}INDEX {index['name']} "
                f"({', '.join(index['column_names'])}){'' if condition is None else f' WHERE {condition}'}"
            )
    assert_matches_snapshot(f"hub_schema_{hub_connection.dialect.name}.txt", lines)


def test_hub_structs_match_migrated_database(hub_connection):
    assert compare_metadata(MigrationContext.configure(hub_connection), metadata) == []


def test_hub_json_columns():
    import_submodules("covey.hub")
    lines = []
    for name, table in sorted(metadata.tables.items()):
        for column in table.columns:
            if isinstance(column.type, sa.TypeDecorator) and "value_type" in vars(column.type):
                lines += format_types({f"{name}.{column.name}": column.type.value_type})
    assert_matches_snapshot("hub_json_columns.txt", lines)


def test_mode_states():
    assert_matches_snapshot(
        "mode_states.txt",
        format_types(
            {name: MODES[name].state for name in sorted(MODES)}
            | {f"repository/{name}": mode.state for name, mode in REPOSITORY_MODES.items()}
        ),
    )


def test_serialized_structs():
    frames = {f"frame/{frame.__struct_config__.tag}": frame for frame in typing.get_args(Frame)}
    assert_matches_snapshot("structs.txt", format_types(SERIALIZED_STRUCTS | frames))


def test_settings():
    lines = [line for group in SETTINGS_GROUPS for line in format_types({"settings": group}) if "." in line]
    assert_matches_snapshot("settings.txt", sorted(lines))


def format_command(command, context):
    """Yield the syntax of `command` and its subcommands. cli/test_reference.py covers help text."""
    yield " ".join([context.command_path, *command.collect_usage_pieces(context)])
    for parameter in command.params:
        info = parameter.to_info_dict()
        is_option = isinstance(parameter, click.Option)
        names = (
            [*parameter.opts, *parameter.secondary_opts] if is_option else [parameter.make_metavar(context)]
        )
        attributes = {
            key: value
            for key, value in (info["type"] | info).items()
            if key in ("choices", "min", "max", "default", "envvar", "required", "multiple", "hidden")
            and value is not None
            and value is not False
        }
        details = [f"{key}={format_value(value)}" for key, value in sorted(attributes.items())]
        type_name = "flag" if info.get("is_flag") else parameter.type.name
        yield " ".join([f"  {', '.join(names)}: {type_name}", *details])
    if isinstance(command, click.Group):
        for name in sorted(command.list_commands(context)):
            subcommand = command.get_command(context, name)
            assert subcommand.name == name
            yield from format_command(subcommand, click.Context(subcommand, context, name))


def test_command_options():
    assert_matches_snapshot(
        "commands.txt", format_command(root_group, click.Context(root_group, info_name="covey"))
    )


def format_parameters(function):
    code = inspect.unwrap(function).__code__
    names = list(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    if code.co_kwonlyargcount:
        names.insert(code.co_argcount, "*")
    return f"({', '.join(name for name in names if name != 'self')})"


def test_python_api():
    lines = []
    for path in PUBLIC_OBJECTS:
        target = pkgutil.resolve_name(path)
        lines.append(path + (format_parameters(target) if inspect.isfunction(target) else ""))
        for name, member in sorted(vars(target).items()):
            if name == "__init__" or not name.startswith("_"):
                lines.append(
                    f"{path}.{name}{format_parameters(member) if inspect.isfunction(member) else ''}"
                )
    modules = [importlib.import_module(f"covey.operations.{name}") for name in ("table", "results")]
    for module in [*modules, *import_submodules("covey.hubclient")]:
        for name, cls in inspect.getmembers(module, inspect.isclass):
            if issubclass(cls, msgspec.Struct) and cls.__module__ == module.__name__ and name[0] != "_":
                lines.append(f"{module.__name__}:{name}({', '.join(cls.__struct_fields__)})")
    assert_matches_snapshot("python_api.txt", lines)
