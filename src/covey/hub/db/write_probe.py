"""A write whose only purpose is to find out whether the database accepts writes."""

import secrets

from covey.hub.db.tables import Fact, facts
from covey.hub.db.transaction import Transaction

PROBE_FACT = "write_probe"


def write_probe(tx: Transaction, byte_count: int) -> None:
    """Overwrite the probe row with `byte_count` bytes. They are random, so that they cannot be compressed."""
    fact = Fact(PROBE_FACT, secrets.token_hex(byte_count // 2))
    if not facts.insert_if_absent(tx, fact):
        facts.update_row(tx, fact, value=fact.value)
