"""Waits for the listings of work and of what needs a user."""

from covey.operations.work import ListAttention, WaitForChange


def wait_for_listing(client, operation, predicate):
    """Return the first result of `operation` that satisfies `predicate`, reading it only after a change."""
    while not predicate(listing := client.call(operation)):
        change = client.call(WaitForChange(version=listing.version, timeout_seconds=30))
        assert change.version != listing.version, listing
    return listing


def wait_for_attention(client, kind):
    listing = wait_for_listing(
        client, ListAttention(), lambda each: kind in [item.kind for item in each.items]
    )
    return next(item for item in listing.items if item.kind == kind)
