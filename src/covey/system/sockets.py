"""Finds out whether the peer of a closing TCP connection received all that was sent to it."""

import asyncio
import socket
import struct
import sys

_CLOSE_TIMEOUT_SECONDS = 30
_POLL_SECONDS = 0.05
_SO_NWRITE = 0x1024


async def confirm_receipt(connection: socket.socket) -> bool:
    """Close `connection`. Return False if its peer resets it, or leaves data unacknowledged."""
    with connection:
        connection.setblocking(False)
        try:
            async with asyncio.timeout(_CLOSE_TIMEOUT_SECONDS):
                connection.shutdown(socket.SHUT_WR)
                while await asyncio.get_running_loop().sock_recv(connection, 4096):
                    pass
                # The peer may have closed its end before the data arrived. It then answers with a reset.
                while _has_unacknowledged_data(connection):
                    if connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                        return False
                    await asyncio.sleep(_POLL_SECONDS)
        except TimeoutError:
            return not _has_unacknowledged_data(connection)
        except OSError:
            return False
    return True


def _has_unacknowledged_data(connection: socket.socket) -> bool:
    byte_count = 0
    if sys.platform == "linux":
        import fcntl
        import termios

        # The count includes the FIN.
        byte_count = struct.unpack("i", fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4)))[0] - 1
    elif sys.platform == "darwin":
        byte_count = connection.getsockopt(socket.SOL_SOCKET, _SO_NWRITE)
    return bool(byte_count > 0)
