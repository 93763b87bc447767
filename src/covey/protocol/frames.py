"""Frames: one JSON object a line. The first six are protocol v4; the rest need the `covey1` capability, and
those for bundles need `bundle1` too.
"""

from typing import Annotated, Literal, get_args

import msgspec
from msgspec import UNSET, Meta, UnsetType

from covey.protocol.canonical_json import Json, encode_compact
from covey.protocol.digests import Digest
from covey.protocol.identity import NODE_ID_PATTERN, PUBLIC_KEY_PATTERN
from covey.protocol.ops import Op
from covey.protocol.validation import (
    KEY_PATTERN,
    SEAT_PATTERN,
    MalformedError,
    validate_length,
    validate_op,
    validate_pattern,
    validate_range,
)

OLDEST_VERSION, VERSION = 3, 4
MAX_FRAME_SIZE = 1_048_576
MAX_FRAME_OPS = 10_000
MAX_SNAPSHOT_PARTS = 512
MAX_ACK_IDS = 200
MAX_OFFER_OPS = 1_000
MAX_BARRIER_KEYS = 64
MAX_LINKS = 1_000
MAX_SEQ = 2**53
MAX_BUNDLE_FILES = 10_000
MAX_BUNDLE_PREREQUISITES = 1_000
MAX_BUNDLE_READ_BYTES = 128 * 1024
MAX_BUNDLE_ERROR_LENGTH = 500

Intent = Literal["tell", "ask", "reply"]
_Number = Annotated[int, Meta(ge=0, le=MAX_SEQ)]
_CommitHash = Annotated[str, Meta(pattern=r"^([0-9a-f]{40}|[0-9a-f]{64})\Z")]


class _Frame(msgspec.Struct, frozen=True, kw_only=True, tag_field="type", rename="camel"):
    v: int = VERSION

    def validate_fields(self) -> None:
        """Raise MalformedError if a field is out of bounds."""


class HelloFrame(_Frame, frozen=True, kw_only=True, tag="hello"):
    """Opens a connection with the sender's versions and capabilities."""

    min: int
    max: int
    node: str
    caps: tuple[str, ...] = ()
    digest: Digest | UnsetType = UNSET
    label: str | UnsetType = UNSET
    epoch: str | UnsetType = UNSET
    """Identifies this run of the sender, and therefore the numbering of its op stream."""

    def validate_fields(self) -> None:
        validate_range("min", self.min, 1, 1000)
        validate_range("max", self.max, 1, 1000)
        validate_length("node", self.node, 64)
        _validate_strings("caps", self.caps, 32, max_length=32)
        validate_length("label", self.label, 64, 0)
        validate_pattern("epoch", self.epoch, NODE_ID_PATTERN)
        for digest in msgspec.structs.astuple(self.digest) if self.digest else ():
            validate_length("digest", digest, 64, 0)


class UpdateFrame(_Frame, frozen=True, kw_only=True, tag="update"):
    """Ops that the sender wrote."""

    ops: list[Op]

    def validate_fields(self) -> None:
        _validate_ops(self.ops, min_count=1)


class SnapshotFrame(_Frame, frozen=True, kw_only=True, tag="snapshot"):
    """One part of the sender's replica."""

    ops: list[Op]
    part: int | UnsetType = UNSET
    of: int | UnsetType = UNSET

    def validate_fields(self) -> None:
        _validate_ops(self.ops)
        validate_range("part", self.part, 1, MAX_SNAPSHOT_PARTS)
        validate_range("of", self.of, 1, MAX_SNAPSHOT_PARTS)


class MessageFrame(_Frame, frozen=True, kw_only=True, tag="message"):
    """A message for an agent or a node."""

    text: str
    id: str | UnsetType = UNSET
    to: str | UnsetType = UNSET
    corr: str | UnsetType = UNSET
    intent: Intent | UnsetType = UNSET
    from_seat: str | UnsetType = UNSET
    to_seat: str | UnsetType = UNSET
    from_user: bool | UnsetType = UNSET
    """The sending node attests that a user wrote it."""

    def validate_fields(self) -> None:
        validate_length("The message", self.text, MAX_FRAME_SIZE)
        validate_length("id", self.id, 64)
        validate_pattern("to", self.to, PUBLIC_KEY_PATTERN)
        validate_length("corr", self.corr, 64)
        validate_pattern("fromSeat", self.from_seat, SEAT_PATTERN)
        validate_pattern("toSeat", self.to_seat, SEAT_PATTERN)


class AckFrame(_Frame, frozen=True, kw_only=True, tag="ack"):
    """Acknowledges messages by id."""

    ids: list[str]

    def validate_fields(self) -> None:
        _validate_strings("ids", self.ids, MAX_ACK_IDS, min_count=1)


class ByeFrame(_Frame, frozen=True, kw_only=True, tag="bye"):
    """Closes the connection with a reason."""

    reason: str
    detail: str | UnsetType = UNSET

    def validate_fields(self) -> None:
        validate_length("reason", self.reason, 64)
        validate_length("detail", self.detail, 500, 0)


class ResumeFrame(_Frame, frozen=True, kw_only=True, tag="resume"):
    """Requests the receiver's op stream after the cursor (`epoch`, `seq`)."""

    epoch: str
    seq: int

    def validate_fields(self) -> None:
        if self.epoch:
            validate_pattern("epoch", self.epoch, NODE_ID_PATTERN)
        validate_range("seq", self.seq, 0, MAX_SEQ)


class OfferFrame(_Frame, frozen=True, kw_only=True, tag="offer"):
    """Ops that the receiver may lack, each as (seq, key, id). The receiver responds with one `want`."""

    ops: list[tuple[int, str, str]]

    def validate_fields(self) -> None:
        validate_range("The number of ops", len(self.ops), 1, MAX_OFFER_OPS)
        for seq, key, op_id in self.ops:
            validate_range("seq", seq, 1, MAX_SEQ)
            validate_pattern("key", key, KEY_PATTERN)
            validate_pattern("id", op_id, NODE_ID_PATTERN)


class WantFrame(_Frame, frozen=True, kw_only=True, tag="want"):
    """Requests the offered ops with these sequence numbers."""

    seqs: list[int]

    def validate_fields(self) -> None:
        validate_range("The number of seqs", len(self.seqs), 0, MAX_OFFER_OPS)


class OpsFrame(_Frame, frozen=True, kw_only=True, tag="ops"):
    """A batch from the sender's op stream."""

    ops: list[Op]
    upto: int | UnsetType = UNSET
    """The stream is complete up to this sequence number. The receiver stores it as its cursor."""

    def validate_fields(self) -> None:
        _validate_ops(self.ops)
        validate_range("upto", self.upto, 0, MAX_SEQ)


class BarrierFrame(_Frame, frozen=True, kw_only=True, tag="barrier"):
    """Requests an `answer` once the receiver has merged every earlier frame, and has sent all that it wrote
    or holds under `keys`.
    """

    id: int
    keys: list[str]
    """Key prefixes."""
    compare: bool | UnsetType = UNSET
    """Requests `digests` in the answer."""

    def validate_fields(self) -> None:
        validate_range("id", self.id, 0, MAX_SEQ)
        _validate_strings("keys", self.keys, MAX_BARRIER_KEYS, max_length=256)


class AnswerFrame(_Frame, frozen=True, kw_only=True, tag="answer"):
    """The response to a barrier, with the responder's clock."""

    id: int
    now: int
    refused: list[str]
    """The barrier's key prefixes under which an op was rejected."""
    digests: dict[str, str] | UnsetType = UNSET
    """A hash of each part of the responder's replica, by the part's name."""

    def validate_fields(self) -> None:
        _validate_strings("digests", list((self.digests or {}).values()), 16)
        validate_range("now", self.now, 0, MAX_SEQ)
        _validate_strings("refused", self.refused, MAX_BARRIER_KEYS, max_length=256)


class LinksFrame(_Frame, frozen=True, kw_only=True, tag="links"):
    """The nodes that the sender is connected to."""

    covey: list[str]
    p2pa: list[str]
    catching_up: list[str] | UnsetType = UNSET
    """The nodes whose history the sender is still receiving."""
    duplicated: bool | UnsetType = UNSET
    """The sender has just rejected another process that has the receiver's identity."""

    def validate_fields(self) -> None:
        for nodes in (self.covey, self.p2pa, self.catching_up or []):
            validate_range("The number of links", len(nodes), 0, MAX_LINKS)
            for node in nodes:
                validate_pattern("A link", node, NODE_ID_PATTERN)


class PingFrame(_Frame, frozen=True, kw_only=True, tag="ping"):
    """A keepalive."""


class BundleRequestFrame(_Frame, frozen=True, kw_only=True, tag="bundle_request"):
    """Requests a commit of `task`, less the history of `have`. `id` names the transfer in later frames."""

    id: _Number
    task: Annotated[str, Meta(max_length=128)]
    commit: _CommitHash
    project: Annotated[list[Annotated[str, Meta(max_length=64)]], Meta(max_length=8)]
    have: Annotated[list[_CommitHash], Meta(max_length=256)]


class BundleFile(msgspec.Struct, frozen=True):
    """A file of a transfer. `digest` is its SHA-256."""

    digest: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
    size: _Number


class BundleOfferFrame(_Frame, frozen=True, kw_only=True, tag="bundle_offer"):
    """Answers a request. The first of `files` is the git bundle, and the others are its LFS objects."""

    id: _Number
    files: Annotated[list[BundleFile], Meta(min_length=1, max_length=MAX_BUNDLE_FILES)]
    prerequisites: Annotated[list[_CommitHash], Meta(max_length=MAX_BUNDLE_PREREQUISITES)]


class BundleReadFrame(_Frame, frozen=True, kw_only=True, tag="bundle_read"):
    """Requests a range of the offered file whose index is `file`."""

    id: _Number
    file: _Number
    offset: _Number
    length: Annotated[int, Meta(ge=1, le=MAX_BUNDLE_READ_BYTES)]


class BundleDataFrame(_Frame, frozen=True, kw_only=True, tag="bundle_data"):
    """Answers a read. `data` is base64 on the wire."""

    id: _Number
    file: _Number
    offset: _Number
    data: Annotated[bytes, Meta(max_length=MAX_BUNDLE_READ_BYTES)]


class BundleErrorFrame(_Frame, frozen=True, kw_only=True, tag="bundle_error"):
    """Refuses a request or a read."""

    id: _Number
    code: Annotated[str, Meta(max_length=64)]
    detail: Annotated[str, Meta(max_length=MAX_BUNDLE_ERROR_LENGTH)] = ""


class BundleAvailableFrame(_Frame, frozen=True, kw_only=True, tag="bundle_available"):
    """A refused request for `commit`, or for any commit if it is empty, may now succeed."""

    commit: Annotated[str, Meta(max_length=64)]


BundleFrame = (
    BundleRequestFrame
    | BundleOfferFrame
    | BundleReadFrame
    | BundleDataFrame
    | BundleErrorFrame
    | BundleAvailableFrame
)
V4Frame = HelloFrame | UpdateFrame | SnapshotFrame | MessageFrame | AckFrame | ByeFrame
Frame = (
    V4Frame
    | ResumeFrame
    | OfferFrame
    | WantFrame
    | OpsFrame
    | BarrierFrame
    | AnswerFrame
    | LinksFrame
    | PingFrame
    | BundleFrame
)

# msgspec rebuilds a union's type information on every conversion, which costs more than decoding a small
# frame.
_FRAME_TYPES: dict[str, type[Frame]] = {str(kind.__struct_config__.tag): kind for kind in get_args(Frame)}


def decode_frame(fields: Json) -> Frame:
    """Validate the parsed line `fields`, dropping unknown fields. One invalid op invalidates the frame."""
    kind = fields.get("type") if isinstance(fields, dict) else None
    if not isinstance(kind, str) or kind not in _FRAME_TYPES:
        raise MalformedError("The line is not a frame of a known type.")
    try:
        frame = msgspec.convert(fields, _FRAME_TYPES[kind])
    except (msgspec.ValidationError, UnicodeError) as error:
        raise MalformedError(str(error)) from None
    validate_range("v", fields.get("v", 0), OLDEST_VERSION, VERSION)
    frame.validate_fields()
    return frame


def encode_frame(frame: Frame) -> bytes:
    return encode_compact(frame) + b"\n"


def encode_op_frame(kind: str, encoded_ops: list[bytes], v: int = VERSION, **integer_fields: int) -> bytes:
    """Encode an `update`, `snapshot` or `ops` frame from already encoded ops."""
    header = encode_compact({"type": kind, "v": v, **integer_fields})
    return b'%b,"ops":[%b]}\n' % (header[:-1], b",".join(encoded_ops))


def _validate_ops(ops: list[Op], min_count: int = 0) -> None:
    validate_range("The number of ops", len(ops), min_count, MAX_FRAME_OPS)
    for op in ops:
        validate_op(op)


def _validate_strings(
    name: str, texts: list[str] | tuple[str, ...], max_count: int, *, min_count: int = 0, max_length: int = 64
) -> None:
    validate_range(f"The number of {name}", len(texts), min_count, max_count)
    for text in texts:
        validate_length(name, text, max_length)
