"""The dependencies that are passed to each background service."""

from collections.abc import Callable, Coroutine
from typing import Any

import msgspec

from covey.config.state_directory import StateDirectory
from covey.daemon.admin import NodeAdmin
from covey.node.node import Node
from covey.tools.registry import OperationRegistry


class ServiceContext(msgspec.Struct, frozen=True):
    """The node, its state directory and the registry on which a service registers its operations."""

    node: Node
    state_directory: StateDirectory
    operations: OperationRegistry
    admin: NodeAdmin


ServiceStarter = Callable[[ServiceContext], Coroutine[Any, Any, None] | None]
"""Initializes a service before the first client is served, and returns its coroutine, if any, to run until
the node stops.
"""
