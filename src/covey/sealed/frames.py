"""Length-prefixed framing of byte strings between the sandbox and its child process."""

import struct
from typing import IO


def write_frame(pipe: IO[bytes], *parts: bytes) -> None:
    pipe.write(struct.pack(f">{len(parts)}I", *map(len, parts)))
    pipe.writelines(parts)
    pipe.flush()


def read_frame(pipe: IO[bytes], part_count: int, max_part_bytes: int) -> list[bytes]:
    """Read `part_count` parts. Raise `EOFError` if `pipe` closes or a part exceeds `max_part_bytes`."""
    lengths = struct.unpack(f">{part_count}I", _read_exactly(pipe, 4 * part_count))
    if max(lengths) > max_part_bytes:
        raise EOFError
    return [_read_exactly(pipe, length) for length in lengths]


def _read_exactly(pipe: IO[bytes], length: int) -> bytes:
    data = pipe.read(length)
    if len(data) < length:
        raise EOFError
    return data
