"""Writes the reference pages from the code: `python -m tests.docs.reference`."""
# ruff: noqa: E501 - prose is wrapped as it is in the pages

from pathlib import Path

import msgspec

from covey.cli.commands.config import SETTINGS_GROUPS
from covey.config.settings import get_description
from covey.operations.arguments import get_argument_specs
from covey.operations.table import INSTRUCTIONS, OPERATIONS

DOCS = Path(__file__).parents[2] / "docs"
NOTICE = "<!-- Written by `python -m tests.docs.reference`. -->"


def render_tools_page():
    rows = []
    for name, operation in OPERATIONS.items():
        listed = {
            key: argument for key, argument in get_argument_specs(operation).items() if argument.is_listed
        }
        arguments = ", ".join(
            f"`{key}`" if argument.required else f"`{key}?`" for key, argument in listed.items()
        )
        rows.append(f"| `{name}` | {arguments} | {operation.get_description()} |")
    return f"""# MCP tools

{NOTICE}

These are the descriptions that models see. [How the node works](../guides/concepts.md) and [the backlog](../guides/backlog.md) give
the rules behind them.

| Tool | Arguments | Description |
|---|---|---|
{chr(10).join(rows)}

## Results

Each result is one block of text: a sentence, or unindented JSON that leaves out empty and default fields. One that
would exceed about 8 KB is truncated, and includes the `cursor` for the rest. An error sets `isError`, names the cause and
the fix, and changes nothing. Programs also receive [its code and details](python.md#error-codes).

Numbers, booleans and lists may arrive as JSON text, and are read by their declared type. A `value` or `result` is
never reinterpreted: a string stays a string. `null` for an optional argument means that it is absent.

## Server instructions

```text
{INSTRUCTIONS}
```
"""


def render_settings_page():
    def render_row(setting):
        default = "" if setting.default in ("", (), None, msgspec.NODEFAULT) else setting.default
        default_text = ",".join(default) if isinstance(default, tuple) else str(default)
        default_text = default_text.lower() if isinstance(default, bool) else default_text
        return f"| `{setting.name}` | {default_text and f'`{default_text}`'} | {get_description(setting)} |"

    tables = [
        f"## {group.__name__.removesuffix('Settings')}\n\n| Name | Default | Meaning |\n|---|---|---|\n"
        + "\n".join(map(render_row, msgspec.structs.fields(group)))
        for group in SETTINGS_GROUPS
    ]
    return f"""# Settings

{NOTICE}

`covey config set NAME VALUE` saves a setting in `config.json`, and restarts a running node to apply it; attached
agents reconnect. `COVEY_NAME` in the environment overrides the file, and `P2PA_NAME` is read where that is unset
([P2PA](../guides/moving-from-p2pa.md) is the Node.js MCP server whose protocol Covey implements).
The node keeps the environment of whichever client started it. Lists are comma-separated. `config set` saves
an absolute path; a relative path in the file or the environment is resolved from the state directory.

{(chr(10) * 2).join(tables)}

## Environment only

| Variable | Meaning |
|---|---|
| `COVEY_CONFIG_DIR` | The state directory, instead of `~/.covey`. `P2PA_CONFIG_DIR` is not read |
| `COVEY_SPACE` | A separate node, under `spaces/` in that directory |
| `COVEY_AGENT` | The seat to act as |
| `COVEY_PEER_LABEL` | A new node's label, instead of the host name |
"""


PAGE_RENDERERS = {"reference/tools.md": render_tools_page, "reference/settings.md": render_settings_page}

if __name__ == "__main__":
    for name, page in PAGE_RENDERERS.items():
        (DOCS / name).write_text(page(), "utf-8")
