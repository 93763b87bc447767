"""An operation is a struct of its arguments. It declares its name; its docstring is the description."""

from typing import Any, ClassVar, cast, get_args

import msgspec

UNLISTED = msgspec.Meta(extra={"unlisted": True})
"""Marks an argument that programs pass, and that models are not shown."""


class Operation[Outcome](msgspec.Struct, kw_only=True, omit_defaults=True):
    """The base class of every operation. Its type parameter is the type of the result."""

    operation_name: ClassVar[str]
    """The MCP tool name and the `operation` field of a socket request. Every subclass must set it."""
    repeatable: ClassVar[bool] = False
    """True for a read-only operation, which is retried if the node restarts during the call."""
    redacted_fields: ClassVar[tuple[str, ...]] = ()
    """The arguments that report on work. The node removes the caller's secrets from them."""
    agent_redacted_fields: ClassVar[tuple[str, ...]] = ()
    """The arguments from which it does so only for an agent. A user's own text is stored as typed."""

    @classmethod
    def get_name(cls) -> str:
        return cls.operation_name

    @classmethod
    def get_description(cls) -> str:
        return " ".join((cls.__doc__ or "").split())

    @classmethod
    def get_result_type(cls) -> type[Outcome]:
        return cast(type[Outcome], get_args(cast(Any, cls).__orig_bases__[0])[0])


def collect_operations(module_name: str) -> dict[str, type[Operation[Any]]]:
    """Return the operations defined in the module `module_name`, by name, in definition order."""
    defined = (operation for operation in Operation.__subclasses__() if operation.__module__ == module_name)
    return {operation.get_name(): operation for operation in defined}
