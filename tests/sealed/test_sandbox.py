import asyncio
import json

import psutil
import pytest

from covey.sealed.sandbox import Limits, Sandbox

pytestmark = pytest.mark.anyio

LENGTH_TOOL = b"function run(input) { return input.length; }"


async def test_exceeded_limit_fails_only_that_run(engine_cache):
    memory_error = "The tool needed more than 32 MiB of memory."
    recursion_error = "The tool recursed too deeply."
    cases = {
        "const all = []; for (;;) all.push(new Uint8Array(1 << 20));": memory_error,
        "globalThis.kept = []; for (;;) kept.push({ n: kept.length });": memory_error,
        "let text = 'x'; for (;;) text = [text, text].join('');": memory_error,
        "return run(input) + 1;": recursion_error,
        "return JSON.parse('['.repeat(1e6));": recursion_error,
    }
    async with Sandbox(engine_cache, Limits(timeout_seconds=60, memory_bytes=32 * 2**20)) as sandbox:
        for body, error in cases.items():
            report = await sandbox.run_tool(f"function run(input) {{ {body} }}".encode(), b"")
            assert (report.result, report.error) == (b"", error), body
            assert (await sandbox.run_tool(LENGTH_TOOL, b"abc")).result == b"3"


async def test_default_memory_and_output_limits(engine_cache):
    async with Sandbox(engine_cache, Limits()) as sandbox:
        report = await sandbox.run_tool(b"const run = () => new ArrayBuffer(513 * 2 ** 20).byteLength", b"")
        assert report.error == "The tool needed more than 512 MiB of memory."
        report = await sandbox.run_tool(b"const run = () => 'x'.repeat(1024).repeat(8192)", b"")
        assert (report.result, report.error) == (b"", "The result is larger than 8 MiB.")
        report = await sandbox.run_tool(
            b"function run() { for (const _ of Array(99)) console.log('x'.repeat(999)); return 1 }", b""
        )
        assert (report.result, len(report.log)) == (b"1", 65536)


async def test_infinite_loops_are_killed_and_leave_no_process(engine_cache):
    infinite_loops = [
        "for (;;) try { for (;;); } catch {}",
        "return /(a+)+$/.test('a'.repeat(80) + 'b');",
        "return Array.prototype.includes.call({ length: 2 ** 53 - 1 }, 1);",
        "const again = () => Promise.resolve().then(again); again(); return 1;",
    ]
    existing_processes = set(psutil.Process().children(recursive=True))
    async with Sandbox(engine_cache, Limits(timeout_seconds=0.5)) as sandbox:
        runs = asyncio.gather(
            *(sandbox.run_tool(f"function run() {{ {body} }}".encode(), b"") for body in infinite_loops)
        )
        started_processes = set()
        while not runs.done():
            started_processes |= set(psutil.Process().children(recursive=True)) - existing_processes
            await asyncio.wait([runs], timeout=0.1)
        assert {report.error for report in runs.result()} == {"The tool ran for more than 0.5 seconds."}
        sandbox.limits = Limits()
        assert (await sandbox.run_tool(LENGTH_TOOL, b"abc")).result == b"3"
    assert len(started_processes) >= len(infinite_loops)
    for process in psutil.wait_procs(started_processes, timeout=0.2)[1]:
        assert process.status() == psutil.STATUS_ZOMBIE


async def test_concurrency_is_limited(engine_cache):
    tool = b"function run() { const t = Date.now(); while (Date.now() < t + 40); return [t, Date.now()] }"
    async with Sandbox(engine_cache, Limits(max_concurrency=2)) as sandbox:
        reports = await asyncio.gather(*(sandbox.run_tool(tool, b"") for _ in range(10)))
    spans = [json.loads(report.result) for report in reports]
    assert max(sum(start <= timestamp < end for start, end in spans) for timestamp, _ in spans) <= 2


async def test_tool_globals_results_and_errors(engine_cache):
    forbidden_globals = [
        "require",
        "process",
        "fetch",
        "XMLHttpRequest",
        "WebAssembly",
        "std",
        "os",
        "Deno",
        "leftover",
    ]
    results = {
        "globalThis.leftover = 1; const run = (input) => input": "é\0😀\r\n",
        f"const run = () => {forbidden_globals}.filter((name) => name in globalThis)": [],
        "\ufeff'use strict'; async function run() { return await null; } // no newline": None,
        "const run = () => '😀'.slice(0, 1)": "\ud83d",
        "const run = () => [Buffer.from('é').toString('base64'), `${Buffer.from('c3a9', 'hex')}`]": [
            "w6k=",
            "é",
        ],
        "const sum = (n) => n && n + sum(n - 1); const run = () => sum(1000)": 500500,
    }
    errors = {
        "\nconst run = () => null.x": "TypeError: cannot read property 'x' of null (near line 2)",
        "const run = () => import('fs')": "ReferenceError: Error resolving module 'fs'",
        "function run(] {}": "SyntaxError",
        "function go() {}": "The tool must define a function run(input).",
        "function run() {}": "run(input) must return a JSON value",
        "const run = () => new Promise(() => {})": "Its promise never settled.",
    }
    async with Sandbox(engine_cache, Limits()) as sandbox:
        for tool, result in results.items():
            report = await sandbox.run_tool(tool.encode(), "\ufeffé\0😀\r\n".encode())
            assert json.loads(report.result or '"failed"') == result, report
        for tool, error in errors.items():
            assert (await sandbox.run_tool(tool.encode(), b"")).error.startswith(error)
        for unfinished, line in ((b"function run() {\n", 1), (b"function run() {\r\n  return 1\r\n\r\n", 2)):
            assert (await sandbox.run_tool(unfinished, b"")).error.endswith(f"(near line {line})")
        assert (
            "The input is not UTF-8 text (see byte 3)"
            in (await sandbox.run_tool(LENGTH_TOOL, b"caf\xe9")).error
        )
        assert len({(await sandbox.run_tool(b"const run = Math.random", b"")).result for _ in range(3)}) == 3


async def test_corrupt_cache_is_recompiled(engine_cache, tmp_path):
    (tmp_path / next(engine_cache.iterdir()).name).write_bytes(b"not machine code")
    async with Sandbox(tmp_path, Limits()) as sandbox:
        assert (await sandbox.run_tool(LENGTH_TOOL, b"abc")).result == b"3"
