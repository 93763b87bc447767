"""QuickJS as WebAssembly, with no access to files, sockets, environment variables or output streams.

quickjs-rs supplies the build. Its Python layer is not used, because it shares the process's output with the
guest and relies on the guest to enforce the memory limit.
"""

import importlib.util
import struct
import zlib
from pathlib import Path
from typing import Any, cast

import wasmtime

_STACK_BYTES = 2 * 2**20
# Stubs for the build's imports. They reject every host call and module load, and never interrupt.
_HOST_STUBS_WAT = """(module
  (func (export "host_call") (param i32 i32 i32 i32 i32) (result i32) i32.const -1)
  (func (export "host_interrupt") (result i32) i32.const 0)
  (func (export "host_module_normalize") (param i32 i32 i32 i32 i32) (result i32) i32.const 0)
  (func (export "host_module_load") (param i32 i32 i32) (result i32) i32.const 0))"""


class EngineError(Exception):
    """An engine call failed, which in practice means that the guest is out of memory."""


def _create_runtime() -> wasmtime.Engine:
    config = wasmtime.Config()
    config.max_wasm_stack = _STACK_BYTES
    # The process must have no threads when it forks.
    config.parallel_compilation = False
    return wasmtime.Engine(config)


def _load_compiled_module(runtime: wasmtime.Engine, cache_directory: Path) -> wasmtime.Module:
    """Load the machine code from `cache_directory`, because compiling takes about a second.

    A cache file from another version or processor is recompiled and replaced.
    """
    package = importlib.util.find_spec("quickjs_rs")
    assert package is not None
    wasm_bytes = Path(package.origin or "").with_name("_guest.wasm").read_bytes()
    cache_file = cache_directory / f"engine-{zlib.crc32(wasm_bytes):08x}.bin"
    try:
        return wasmtime.Module.deserialize_file(runtime, str(cache_file))
    except wasmtime.WasmtimeError:
        from covey.config.config_file import replace_file

        module = wasmtime.Module(runtime, wasm_bytes)
        replace_file(cache_file, bytes(module.serialize()))
        return module


class QuickJsEngine:
    """A single-use JavaScript realm. Values are represented by integer handles."""

    def __init__(self, cache_directory: Path, memory_bytes: int) -> None:
        runtime = _create_runtime()
        self._store = store = wasmtime.Store(runtime)
        store.set_limits(memory_size=memory_bytes)
        store.set_wasi(wasmtime.WasiConfig())
        linker = wasmtime.Linker(runtime)
        linker.define_wasi()
        linker.define_instance(
            store, "env", wasmtime.Instance(store, wasmtime.Module(runtime, _HOST_STUBS_WAT), [])
        )
        self._exports = linker.instantiate(store, _load_compiled_module(runtime, cache_directory)).exports(
            store
        )
        self._memory = cast(wasmtime.Memory, self._exports["memory"])
        self._result_address = self._call_export("qjs_alloc", 4)

    def evaluate_source(self, source: bytes) -> int:
        return self._call_for_handle("eval_code", self._copy_to_guest(source), len(source))

    def create_string(self, utf8: bytes) -> int:
        address = self._copy_to_guest(utf8)
        handle = self._call_export("new_string", address, len(utf8))
        self._call_export("qjs_free", address, len(utf8))
        if not handle:
            raise EngineError
        return handle

    def call_function(self, function: int, *arguments: int) -> int:
        """Call `function` with `arguments`, then run the pending promise jobs."""
        arguments_address = self._copy_to_guest(struct.pack(f"<{len(arguments)}i", *arguments))
        value = self._call_for_handle(
            "call_function", function, self._call_export("new_undefined"), arguments_address, len(arguments)
        )
        while self._call_export("execute_pending_jobs") > 0:
            pass
        return value

    def read_string_item(self, array: int, index: int, max_bytes: int) -> bytes | None:
        """Return the string `array[index]` as UTF-8, or None if it exceeds `max_bytes`."""
        item = self._call_for_handle("get_index", array, index)
        if self._call_export("get_string", item):
            raise EngineError
        length, address = self._call_export("qjs_last_len"), self._call_export("qjs_last_ptr")
        if length > max_bytes:
            return None
        return bytes(self._memory.read(self._store, address, address + length)) if length else b""

    def _call_export(self, name: str, *arguments: int) -> int:
        function: Any = self._exports[name]
        return int(function(self._store, *arguments) or 0)

    def _call_for_handle(self, name: str, *arguments: int) -> int:
        if self._call_export(name, *arguments, self._result_address):
            raise EngineError
        return int.from_bytes(
            self._memory.read(self._store, self._result_address, self._result_address + 4),
            "little",
            signed=True,
        )

    def _copy_to_guest(self, data: bytes) -> int:
        address = self._call_export("qjs_alloc", len(data))
        if data:
            if not address:
                raise EngineError
            self._memory.write(self._store, data, address)
        return address
