"""Sealed compute: the publisher's client, the runner and its sandbox. See `covey.sealed.client`."""
