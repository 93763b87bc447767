"""The sandbox's child process: python -m covey.sealed.child CACHE MEMORY_BYTES OUTPUT_BYTES

It reads one tool and one input, writes the result, the error and the log, and exits. Where the platform
allows, it forks first, so that each run gets a new process without reloading the engine. The parent of the
fork never reads any input.
"""

import os
import sys
from pathlib import Path

import wasmtime

from covey.sealed import frames
from covey.sealed.quickjs import EngineError, QuickJsEngine
from covey.system.sandbox import disable_core_dumps, fork_per_run

_MAX_REQUEST_BYTES = 2**26
_MAX_TEXT_BYTES = 2**18
# QuickJS reports a failed allocation only with this text.
_OUT_OF_MEMORY_ERROR = b"InternalError: out of memory"


def main(cache_directory: str, memory_bytes: int, output_bytes: int) -> None:
    disable_core_dumps()
    engine = QuickJsEngine(Path(cache_directory), memory_bytes)
    harness = Path(__file__).with_name("harness.js").read_bytes()
    frames.write_frame(sys.stdout.buffer, b"ready")
    # Discard stderr: from here on, an error message could contain plaintext.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    fork_per_run()
    # Evaluate after the fork, so that each run has its own random seed.
    entry_point = engine.evaluate_source(harness)
    tool, input_text = frames.read_frame(sys.stdin.buffer, 2, _MAX_REQUEST_BYTES)
    result, error, log = _run_tool(engine, entry_point, tool, input_text, output_bytes)
    if error.startswith(_OUT_OF_MEMORY_ERROR):
        error = f"The tool needed more than {memory_bytes // 2**20} MiB of memory.".encode()
    frames.write_frame(sys.stdout.buffer, result, error, log)
    os._exit(0)


def _run_tool(
    engine: QuickJsEngine, entry_point: int, tool: bytes, input_text: bytes, max_output_bytes: int
) -> tuple[bytes, bytes, bytes]:
    try:
        outcome = engine.call_function(
            entry_point, engine.create_string(tool), engine.create_string(input_text)
        )
        error, log = (engine.read_string_item(outcome, index, _MAX_TEXT_BYTES) or b"" for index in (1, 2))
        result = engine.read_string_item(outcome, 0, max_output_bytes)
    except (EngineError, wasmtime.Trap) as exception:
        # The guest's stack is at the bottom of its memory, so an overflow traps as an out-of-bounds access.
        overflow_codes = (wasmtime.TrapCode.STACK_OVERFLOW, wasmtime.TrapCode.MEMORY_OUT_OF_BOUNDS)
        if isinstance(exception, wasmtime.Trap) and exception.trap_code in overflow_codes:
            return b"", b"The tool recursed too deeply.", b""
        # The guest aborts when one of its internal allocations fails.
        return b"", _OUT_OF_MEMORY_ERROR, b""
    if result is None:
        return b"", f"The result is larger than {max_output_bytes // 2**20} MiB.".encode(), log
    return result, error, log


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
