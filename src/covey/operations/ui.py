"""The operation behind `covey ui`. Not an MCP tool."""

from covey.operations.base import Operation


class CreateSignInLink(Operation[str], kw_only=True):
    """Serve the node's pages on loopback, and return a link that signs one browser in."""

    operation_name = "create_sign_in_link"

    environment: str = ""
    """For the commands that the pages run, such as the check. See `endpoint.encode_environment`."""
