"""Team membership: its rules, and the replication of its records between nodes."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from covey.errors import CoveyError
from covey.node.membership import TEAM_RECORD_PREFIX, Team
from covey.node.replication.address_book import (
    ADDRESS_RECORD_PREFIX,
    AddressBook,
    AddressRecord,
    is_authored_by_owner,
)
from covey.node.state.replica import read_record
from covey.node.team_file import SavedTeam
from covey.protocol.identity import Identity
from covey.protocol.team import Membership, Statement
from tests.support.cluster import MemoryStream, derive_identity

pytestmark = pytest.mark.anyio

NAMES_BY_KEY = {derive_identity(name).public_key: name for name in "abcdex"}


def get_public_key(name):
    return derive_identity(name).public_key


def sign_statement(signer, action, member, under, **fields):
    draft = Statement(
        does=action,
        member=get_public_key(member),
        by=get_public_key(signer),
        at=0,
        under=under and under.id,
        **fields,
    )
    return draft.sign_with(derive_identity(signer))


A = sign_statement("a", "admit", "a", None)
B = sign_statement("a", "admit", "b", A)
C = sign_statement("b", "admit", "c", B)
B_REMOVAL = sign_statement("a", "remove", "b", A, keeps=(C.id,))
B_READMISSION = sign_statement("c", "admit", "b", C, lifts=(B_REMOVAL.id,))


def compute_members(*statements):
    membership = Membership(A.id, {statement.id: statement for statement in (A, B, C, *statements)})
    return "".join(sorted(NAMES_BY_KEY[member] for member in membership.members))


@pytest.mark.parametrize(
    ("statements", "expected"),
    [
        pytest.param([], "abc", id="any member admits"),
        pytest.param([sign_statement("x", "admit", "x", None)], "abc", id="a second founder is nobody"),
        pytest.param([sign_statement("x", "admit", "d", A)], "abc", id="an outsider admits nobody"),
        pytest.param([sign_statement("x", "remove", "a", B)], "abc", id="an outsider removes nobody"),
        pytest.param([B_REMOVAL], "ac", id="earlier admissions outlive their signer"),
        pytest.param(
            [B_REMOVAL, sign_statement("c", "admit", "b", C)], "ac", id="removal beats an unaware admission"
        ),
        pytest.param(
            [B_REMOVAL, sign_statement("b", "admit", "b", B, lifts=(B_REMOVAL.id,))],
            "ac",
            id="no self-readmission",
        ),
        pytest.param(
            [B_REMOVAL, d := sign_statement("b", "admit", "d", B), sign_statement("d", "admit", "e", d)],
            "ac",
            id="no heirs",
        ),
        pytest.param(
            [B_REMOVAL, sign_statement("b", "admit", "d", B_REMOVAL)], "ac", id="a removal entitles nobody"
        ),
        pytest.param(
            [B_REMOVAL, sign_statement("b", "remove", "a", B, keeps=(B.id,))],
            "c",
            id="both sides of a duel lose",
        ),
        pytest.param(
            [B_REMOVAL, B_READMISSION, sign_statement("b", "admit", "e", B_READMISSION)],
            "abce",
            id="a member can readmit",
        ),
        pytest.param([B_REMOVAL, B_READMISSION, d], "abc", id="readmission revives nothing"),
        pytest.param(
            [sign_statement("c", "remove", "a", C, keeps=(B.id,))], "bc", id="the founder can be removed"
        ),
    ],
)
def test_membership_rules(statements, expected):
    assert compute_members(*statements) == expected


@settings(max_examples=60)
@given(st.data())
def test_membership_is_order_independent_and_only_lift_undoes_removal(data):
    history = [A, B, C]
    for _ in range(8):
        under = data.draw(st.sampled_from(history))
        referenced_ids = tuple(s.id for s in data.draw(st.lists(st.sampled_from(history), max_size=3)))
        action, member = data.draw(st.sampled_from(["admit", "remove"])), data.draw(st.sampled_from("abcde"))
        history.append(
            sign_statement(
                NAMES_BY_KEY[under.member], action, member, under, lifts=referenced_ids, keeps=referenced_ids
            )
        )
    one, other = (
        Membership(A.id, {s.id: s for s in order}) for order in (history, data.draw(st.permutations(history)))
    )
    assert (one.members, one.removed) == (other.members, other.removed)
    earlier = Membership(A.id, {s.id: s for s in history[:7]})
    for member in one.members:
        assert earlier.removals.get(member, {}).keys() <= set(one.get_admission(member).lifts)


def test_modified_statement_is_not_authentic():
    assert B.is_authentic()
    assert not replace(B, member=get_public_key("x")).is_authentic()


def attach_team(member, saved=None):
    member.team = Team(member.node, saved or SavedTeam(), lambda saved: setattr(member, "saved", saved))
    return member


async def connect_unpaired(cluster, one, other):
    """Connect two members without pairing them, unlike `cluster.connect`."""
    near, far = MemoryStream.create_pair(one.key, other.key)
    cluster.streams[one, other] = cluster.streams[other, one] = near
    one.serve(near)
    other.serve(far)
    await cluster.advance_time(2)


async def admit_member(cluster, inviter, joiner):
    inviter.team.admit_member(joiner.key, joiner.name, inviter.team.list_removal_ids())
    joiner.team.join_team(inviter.team.id, inviter.team.statements.values())
    await connect_unpaired(cluster, inviter, joiner)


def get_teammate_labels(member):
    return "".join(sorted(peer.label for peer in member.node.peers.teammates.values()))


@pytest.fixture
async def line_team(cluster):
    """A team connected as a - b - c."""
    a, b, c = (attach_team(cluster.add_member(name)) for name in "abc")
    a.team.create_team()
    await admit_member(cluster, a, b)
    await admit_member(cluster, b, c)
    return a, b, c


async def test_admissions_replicate_and_members_are_trusted(line_team):
    a, b, c = line_team
    assert (get_teammate_labels(a), get_teammate_labels(b), get_teammate_labels(c)) == ("bc", "ac", "ab")
    assert a.node.peers.is_trusted(c.key)
    assert await a.create_agent().get_document() == {}


async def test_removal_disconnects_every_member_even_if_paired(cluster, line_team):
    a, b, c = line_team
    b.trust_peer("c")
    a.team.remove_member(c.key)
    await cluster.advance_time()
    assert (get_teammate_labels(a), get_teammate_labels(b), c.node.replication.peer_manager.sessions) == (
        "b",
        "a",
        {},
    )
    assert not b.node.peers.is_trusted(c.key)
    c.team.receive_statements(b.key, b.team.get_removal_proof(c.key))
    assert (c.team.was_removed, get_teammate_labels(c)) == (True, "")


async def test_node_over_disk_quota_still_receives_removal(cluster, line_team, monkeypatch):
    a, b, c = line_team
    monkeypatch.setattr(b.node.store, "get_used_bytes", lambda: 10**12)
    await b.create_agent().push_context(key="k", value=1)
    await cluster.advance_time(1.5)
    a.team.remove_member(c.key)
    await cluster.advance_time()
    assert (b.node.state.quota.is_exceeded, get_teammate_labels(b)) == (True, "a")


async def test_removed_node_cannot_act_through_shared_peer(cluster, line_team):
    a, b, c = line_team
    a.team.remove_member(c.key)
    await cluster.advance_time()
    (removal,) = a.team.list_removal_ids()
    record = f"{TEAM_RECORD_PREFIX}{a.team.id}/{removal}"
    # Not a member, so it relays every op that it receives.
    intermediary = cluster.add_member("x")
    await cluster.connect(intermediary, a)
    await cluster.connect(intermediary, c)
    c.team.admit_member(get_public_key("d"), "d", ())
    c.team.remove_member(a.key)
    c.node.state.replica.put_record(record, None)
    c.node.state.replica.put_record("@covey/other", "arrives")
    await cluster.advance_time(3)

    assert read_record(a.node.state.replica.get_cell("@covey/other"), str) == "arrives"
    assert (get_teammate_labels(a), get_teammate_labels(b)) == ("b", "a")
    assert read_record(a.node.state.replica.get_cell(record), Statement).id == removal


@pytest.mark.parametrize("forgery", [None, "junk", B], ids=["deleted", "junk", "another statement"])
async def test_member_cannot_overwrite_record(cluster, line_team, forgery):
    a, b, c = line_team
    a.team.remove_member(c.key)
    await cluster.advance_time()
    record = f"{TEAM_RECORD_PREFIX}{a.team.id}/{a.team.list_removal_ids()[0]}"
    b.node.state.replica.put_record(record, forgery)
    await cluster.advance_time(3)
    assert read_record(a.node.state.replica.get_cell(record), Statement).does == "remove"


async def test_member_that_reached_statement_limit_can_be_removed(cluster, line_team, monkeypatch):
    a, b, c = line_team
    monkeypatch.setattr("covey.node.membership.MAX_STATEMENTS", 4)
    for name in "de":
        c.team.admit_member(get_public_key(name), name, ())
    await cluster.advance_time()
    assert get_teammate_labels(b) == "acd"
    a.team.remove_member(c.key)
    await cluster.advance_time()
    assert get_teammate_labels(b) == "ad"


async def test_admission_concurrent_with_signer_removal_is_undone(cluster, line_team):
    a, b, c = line_team
    await cluster.disconnect(a, b)
    a.team.remove_member(c.key)
    await admit_member(cluster, c, d := attach_team(cluster.add_member("d")))
    assert get_teammate_labels(b) == "acd"
    await connect_unpaired(cluster, a, b)
    assert (get_teammate_labels(a), get_teammate_labels(b)) == ("b", "a")
    a.team.accept_credentials(d.key, d.team.get_credentials())
    assert get_teammate_labels(a) == "b"


async def test_member_that_missed_admission_accepts_credentials(cluster, line_team):
    a, b, c = line_team
    await cluster.disconnect(a, b)
    await admit_member(cluster, c, d := attach_team(cluster.add_member("d")))
    a.team.accept_credentials(get_public_key("x"), d.team.get_credentials())
    assert get_teammate_labels(a) == "bc"
    a.team.accept_credentials(d.key, d.team.get_credentials())
    assert get_teammate_labels(a) == "bcd"


async def test_only_invite_created_after_removal_readmits(cluster, line_team):
    a, b, c = line_team
    known_before = a.team.list_removal_ids()
    a.team.remove_member(c.key)
    a.team.admit_member(c.key, "c", known_before)
    assert get_teammate_labels(a) == "b"
    await admit_member(cluster, a, c)
    assert (get_teammate_labels(a), get_teammate_labels(b), get_teammate_labels(c)) == ("bc", "ac", "ab")


async def test_leaving_does_not_remove_other_members(cluster, line_team):
    a, b, c = line_team
    await b.team.leave_team()
    await cluster.advance_time()
    assert (get_teammate_labels(a), get_teammate_labels(b), get_teammate_labels(c), b.team.was_removed) == (
        "c",
        "",
        "a",
        False,
    )
    with pytest.raises(CoveyError, match="not in a team"):
        await b.team.leave_team()


async def test_wiped_node_republishes_unreplicated_removal(cluster, line_team):
    a, b, c = line_team
    await cluster.disconnect(a, b)
    a.team.remove_member(c.key)
    await a.stop()
    a.database.unlink()
    a.start()
    await connect_unpaired(cluster, attach_team(a, a.saved), b)
    assert (get_teammate_labels(a), get_teammate_labels(b)) == ("b", "a")


async def test_addresses_are_relayed_and_only_owner_can_change_them(cluster, line_team):
    a, b, c = line_team
    address_books = {
        member: AddressBook(member.node.store, member.node.state.replica, member.node.peers)
        for member in line_team
    }
    a.node.replication.validator.record_filters[ADDRESS_RECORD_PREFIX] = is_authored_by_owner
    address_books[c].publish_addresses(c.key, ("127.0.0.1:7",))
    await cluster.advance_time(2)
    b.node.state.replica.put_record(ADDRESS_RECORD_PREFIX + c.id, AddressRecord(("127.0.0.1:8",)))
    await cluster.advance_time(2)
    assert address_books[a].get_addresses(c.key) == ["127.0.0.1:7"]
    assert address_books[b].get_addresses(c.key) == []


def test_founding_statement_matches_documented_vector():
    founder = Identity(b"\x01" * 32)
    own_key = founder.public_key
    founding = Statement(
        does="admit", member=own_key, by=own_key, at=1_800_000_000_000, label="ash"
    ).sign_with(founder)
    assert founding.id == "4eb6fd3132b3a8f9d5bc74123bf2fb44"
    assert founding.sig.startswith("EfqQSZYKfI4WaS2uC7ZWkDdQMSZzYKeC")
