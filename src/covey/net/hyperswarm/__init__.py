"""Streams over Hyperswarm, through a Node.js child process. Commands import this module, so keep it cheap to
import.
"""

import shutil


def get_node_js_error() -> str:
    """Return an error message if Node.js is not installed, otherwise ""."""
    if shutil.which("node"):
        return ""
    return (
        "Node.js is missing, and Hyperswarm (the way to P2PA nodes and the DHT) needs it. "
        "Install Node.js 26 or later, then run `covey start`."
    )
