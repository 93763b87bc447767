"""`covey import` and `covey export`."""

import asyncio
import io
import json
import os
import re
import shutil

import psutil
import pytest

from covey.config.endpoint import DATABASE_FILE
from covey.config.peers import initialize_node
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.node.storage.database import Store
from covey.node.transfer.exporter import export_node
from covey.node.transfer.importer import import_p2pa_directory
from covey.node.transfer.offline import create_offline_node
from covey.node.transfer.p2pa_reader import read_p2pa_directory
from covey.operations import table
from covey.protocol.frames import MessageFrame
from tests.support.vectors import DATA_DIRECTORY, VECTORS

HOME_VECTOR = VECTORS["home"]
(PEER,) = HOME_VECTOR["peers"]
CONTEXT_FILE = "shared_context.md"


@pytest.fixture
def p2pa_directory(tmp_path):
    return shutil.copytree(DATA_DIRECTORY / "p2pa-home", tmp_path / "p2pa", copy_function=shutil.copyfile)


@pytest.fixture
def state_directory(tmp_path):
    return StateDirectory(tmp_path / "covey")


def import_and_export(p2pa_directory, state_directory):
    """Import `p2pa_directory`, and return the import's notes and an export of the result."""
    notes = import_p2pa_directory(
        state_directory, read_p2pa_directory(p2pa_directory), HOME_VECTOR["now"]
    ).notes
    export_node(state_directory, output := io.BytesIO(), HOME_VECTOR["now"])
    return "\n".join(notes), json.loads(output.getvalue())


def edit_file(path, change):
    path.write_bytes(change(path.read_text(encoding="utf-8")).encode())


def edit_json(path, change):
    edit_file(path, lambda text: json.dumps(change(json.loads(text))))


def add_ops(p2pa_directory, *ops):
    edit_file(
        p2pa_directory / CONTEXT_FILE,
        lambda text: text.replace('[{"key"', json.dumps(ops, ensure_ascii=False)[:-1] + ',{"key"'),
    )


def build_unsigned_op(key, kind="lww", **fields):
    return {
        "key": key,
        "entry": {"kind": kind, "hlc": {"w": HOME_VECTOR["now"], "c": 0, "n": PEER[:16]}, **fields},
    }


def snapshot_directory(path):
    return {file.name: (file.read_bytes(), file.stat().st_mtime_ns) for file in path.iterdir()}


def test_import_replaces_only_unused_node_and_export_omits_secrets(machine, p2pa_directory, tmp_path):
    before, laptop = snapshot_directory(p2pa_directory), machine().start_node()
    assert (
        f"{HOME_VECTOR['public_key'][:8]} (laptop-a)" in laptop.run_command("import", p2pa_directory).stdout
    )
    with laptop.open_client("ada") as client:
        assert client.call(table.PullContext(key="plan")).values == {"plan": HOME_VECTOR["document"]["plan"]}
        client.call(table.UpdateTask(task_id="notes", title="Reworded"))
        client.call(table.CreateTask(title="Large", task_id="large"))
        client.call(table.CompleteTask(task_id="large", result="x" * 100_000))
    pid = laptop.get_status().pid
    assert "Nothing was changed" in laptop.run_expecting_error("import", p2pa_directory)
    assert laptop.get_status().pid == pid
    assert snapshot_directory(p2pa_directory) == before

    laptop.run_command("export", "-o", tmp_path / "all.json")
    text = (tmp_path / "all.json").read_text(encoding="utf-8")
    assert HOME_VECTOR["topic"] not in text
    assert "01" * 32 not in text
    tasks = {task["taskId"]: task for task in json.loads(text)["tasks"]}
    assert (tasks["notes"]["title"], tasks["large"]["result"]) == ("Reworded", "x" * 100_000)
    laptop.stop_node()
    assert json.loads(laptop.run_command("export").stdout)["tasks"] == list(tasks.values())


def test_state_directory_inside_p2pa_directory_is_rejected(machine, p2pa_directory):
    before, laptop = snapshot_directory(p2pa_directory), machine()
    laptop.env["COVEY_CONFIG_DIR"] = str(p2pa_directory / "covey")
    assert "never writes" in laptop.run_expecting_error("import", p2pa_directory)
    assert snapshot_directory(p2pa_directory) == before


def test_export_contains_every_record_type(p2pa_directory, state_directory):
    _, exported = import_and_export(p2pa_directory, state_directory)
    assert (exported["format"], exported["version"], exported["node"]["publicKey"]) == (
        "covey-export",
        1,
        HOME_VECTOR["public_key"],
    )
    assert exported["document"] == HOME_VECTOR["document"]
    assert [peer["label"] for peer in exported["peers"]] == ["desktop-b"]
    assert [task["taskId"] for task in exported["tasks"]] == HOME_VECTOR["task_ids"]
    assert {lease["taskId"]: lease["holder"] for lease in exported["leases"] if lease["held"]} == HOME_VECTOR[
        "holders"
    ]
    assert [(message["text"], message["queuedFor"]) for message in exported["messages"]] == [
        ("can you review the plan?", [PEER])
    ]
    assert len(exported["ops"]) == 9


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", "  \n\n"),
        lambda text: text.replace("## Replica State", "## replica state").replace(
            PEER + '",\n', PEER.upper() + '",\n'
        ),
    ],
    ids=["bom", "crlf", "blank space", "letter case"],
)
def test_reformatted_files_import_identically(p2pa_directory, state_directory, tmp_path, resave):
    clean = import_and_export(p2pa_directory, StateDirectory(tmp_path / "clean"))
    for path in p2pa_directory.iterdir():
        edit_file(path, resave)
    assert import_and_export(p2pa_directory, state_directory) == clean


@pytest.mark.parametrize(
    ("name", "corrupt", "expected_error"),
    [
        ("identity.json", lambda text: text.replace("0101", "", 1), "64 hex digits"),
        ("config.json", lambda text: text.replace("]", "],"), "not valid JSON"),
        ("outbox.json", lambda text: text.replace('"text"', '"txt"'), "missing required field `text`"),
        (CONTEXT_FILE, lambda text: text[: text.index('{"key":"files"')], '"Replica State"'),
        (CONTEXT_FILE, lambda text: "some notes", "Active State"),
    ],
)
def test_corrupt_file_is_named_in_error(p2pa_directory, name, corrupt, expected_error):
    edit_file(p2pa_directory / name, corrupt)
    with pytest.raises(CoveyError) as raised:
        read_p2pa_directory(p2pa_directory)
    assert name in str(raised.value)
    assert expected_error in str(raised.value)


def test_running_p2pa_is_rejected_and_stale_lock_is_ignored(p2pa_directory):
    (p2pa_directory / "state-writer.lock").write_text(f"{os.getpid()} {int(psutil.boot_time())}")
    with pytest.raises(CoveyError, match="P2PA is running"):
        read_p2pa_directory(p2pa_directory)
    (p2pa_directory / "state-writer.lock").write_text(f"{os.getpid()} 1")
    assert read_p2pa_directory(p2pa_directory).identity.label == "laptop-a"


@pytest.mark.parametrize("failing_file", ["config.json", DATABASE_FILE])
def test_failed_import_rolls_back(p2pa_directory, state_directory, tmp_path, monkeypatch, failing_file):
    before, replace, failures = (
        initialize_node(state_directory),
        os.replace,
        [state_directory.get_path(failing_file)],
    )

    def fail_once(source, target):
        if str(target) in failures:
            raise OSError(failures.pop())
        replace(source, target)

    names = set(os.listdir(state_directory.path))
    monkeypatch.setattr(os, "replace", fail_once)
    with pytest.raises(OSError, match=failing_file):
        import_and_export(p2pa_directory, state_directory)
    assert (initialize_node(state_directory), set(os.listdir(state_directory.path))) == (before, names)
    assert import_and_export(p2pa_directory, state_directory)[1]["document"] == HOME_VECTOR["document"]
    assert initialize_node(state_directory)[1].port == before[1].port


@pytest.mark.parametrize(("auth", "mode"), [("open", "open"), (None, "strict"), ("opne", "strict")])
def test_auth_is_strict_unless_explicitly_open(p2pa_directory, state_directory, auth, mode):
    edit_json(
        p2pa_directory / "config.json", lambda config: config | {"auth": auth, "requireSignatures": True}
    )
    notes, _ = import_and_export(p2pa_directory, state_directory)
    _, settings = initialize_node(state_directory)
    assert (settings.auth, settings.require_signatures) == (mode, True)
    assert ("covey auth open" in notes) == (mode == "strict")


def test_import_keeps_values_p2pa_cannot_reload_and_reports_skipped_ops(p2pa_directory, state_directory):
    heading_text, large = (
        "a\u2028## Audit Trail\u2028b",
        {f"t{number:03}": f"{number:01000}" for number in range(100)},
    )
    add_ops(
        p2pa_directory,
        build_unsigned_op("trap", value=heading_text),
        build_unsigned_op("large", "orset", adds=large, removes=[]),
        build_unsigned_op("a b"),
    )
    edit_file(
        p2pa_directory / CONTEXT_FILE,
        lambda text: text.replace('"value":"tests in progress"', '"value":"tampered"'),
    )
    edit_file(
        p2pa_directory / CONTEXT_FILE, lambda text: text.replace('"confidence": 0.75', '"confidence": 1')
    )
    notes, exported = import_and_export(p2pa_directory, state_directory)
    assert (exported["document"]["trap"], len(exported["document"]["large"])) == (heading_text, 100)
    assert "status" not in exported["document"]
    for note in ("malformed: a b.", "forged: status.", "Active State differs: plan."):
        assert note in notes


def test_import_without_replica_section_uses_active_state(p2pa_directory, state_directory):
    edit_file(
        p2pa_directory / CONTEXT_FILE,
        lambda text: re.sub(r"## Replica State.*?(?=## Claims)", "", text, flags=re.DOTALL),
    )
    assert import_and_export(p2pa_directory, state_directory)[1]["document"] == {
        key: HOME_VECTOR["document"][key] for key in ("files", "plan", "status")
    }


def test_no_message_is_delivered_twice_in_either_direction(p2pa_directory, state_directory):
    def add_acknowledged_message(outbox):
        return outbox | {
            "messages": [*outbox["messages"], outbox["messages"][0] | {"id": "2", "ackedBy": [PEER]}]
        }

    async def resend_messages():
        store = Store.open(state_directory.get_path(DATABASE_FILE))
        node = create_offline_node(store, initialize_node(state_directory)[0], lambda: HOME_VECTOR["now"])
        for text, message_id in (("again", "00000000-0000-4000-8000-000000000001"), ("new", "other")):
            assert node.agents.router.receive_message(PEER, MessageFrame(text=text, id=message_id))
        outcome = (
            [message.text for _, message in node.agents.inbox.iter_unread("")],
            node.agents.outbox.count_pending(),
            node.agents.outbox.get_next_message(PEER, 0),
        )
        store.close()
        return outcome

    edit_json(p2pa_directory / "outbox.json", add_acknowledged_message)
    import_and_export(p2pa_directory, state_directory)
    unread, pending, (_, frame) = asyncio.run(resend_messages())
    assert (unread, pending) == (["new"], 1)
    assert (frame.id[:8], frame.to, frame.corr, frame.intent) == ("9bb2ad90", PEER, "7c1d94a2-ef0b-43", "ask")
