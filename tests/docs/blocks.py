"""Extracts the code blocks from the docs, and lists the reason for each that these tests do not run."""

import re

from tests.docs.reference import DOCS

# Keyed by the path below the page's section: "hub.md" for docs/guides/hub.md.
PAGES = {page.name: page for page in sorted(DOCS.parent.glob("*.md"))} | {
    "/".join(page.relative_to(DOCS).parts[1:]): page for page in sorted(DOCS.glob("*/**/*.md"))
}
FENCED_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)
_DATA_LANGUAGES = ("csv", "json", "markdown", "text", "toml")
# The prefix of a signed message.
_NON_COMMANDS = ("sealed manifest",)

# Keyed by page, and by a phrase that identifies one of its blocks.
SKIPPED_BLOCKS = {
    ("README.md", "bin/test"): "installs and runs this suite; the demos have tests of their own",
    ("CONTRIBUTING.md", "bin/test"): "runs this suite",
    ("quickstart.md", "python3 -m venv"): "installs from a registry",
    ("testing.md", "agent-clients"): "installs the vendors' clients",
    ("commands.md", "covey completion"): "tests/cli/test_completion.py runs the line for bash",
    ("backlog.md", "covey task delete ID"): "tests/cli/test_tasks.py runs it",
    ("swarm.md", "rate limiting"): "needs real agents; tests/hub_connector runs it with scripted ones",
    ("service.md", "covey service"): "needs a service manager, which tests/cli/test_service.py starts",
    (
        "notifications.md",
        "notify_url",
    ): "contacts a host; tests/daemon/test_notifications.py uses a local one",
    ("ui.md", "--no-browser"): "opens a browser; tests/daemon/ui/test_sessions.py runs both lines",
    ("hub-model.md", "ANTHROPIC_API_KEY"): "needs a real model",
    ("testing.md", "llama-server"): "needs a real model",
    ("hyperswarm.md", "~/swarm"): "installs from a registry",
    ("testing.md", "P2PA_DIR"): "needs P2PA",
    ("moving-from-p2pa.md", "p2pa stop"): "needs P2PA",
    ("moving-from-p2pa.md", "p2pa pair"): "needs P2PA",
    ("operations.md", "AWS_ACCESS_KEY_ID"): "needs PostgreSQL and S3, which tests/hub/admin starts",
    ("operations.md", "covey hub copy"): "needs PostgreSQL and S3, which tests/hub/admin starts",
    ("operations.md", "docker compose"): "needs Docker",
    ("python.md", "from covey import Agent"): "tests/client/test_agent.py runs it",
}


def list_runnable_blocks(page):
    # tests/hub/modes/test_doc_examples.py runs these pages.
    if page.startswith("modes/"):
        return []
    skipped_phrases = [phrase for name, phrase in SKIPPED_BLOCKS if name == page]
    # Benchmarks take minutes, and need an idle machine.
    skipped_phrases.append("python -m bench")
    blocks = FENCED_BLOCK.findall(PAGES[page].read_text("utf-8"))
    commands = [
        code
        for language, code in blocks
        if language not in _DATA_LANGUAGES and (language or "covey " in code)
    ]
    return [code for code in commands if not any(phrase in code for phrase in skipped_phrases)]


def get_data_block(page, language):
    return next(
        code
        for block_language, code in FENCED_BLOCK.findall(PAGES[page].read_text("utf-8"))
        if block_language == language
    )


def list_quoted_commands(page):
    """Return every `covey ...` on `page`, in a block or in prose, up to where the shell would end it."""
    text = PAGES[page].read_text("utf-8")
    lines = [
        line
        for language, code in FENCED_BLOCK.findall(text)
        if language != "text"
        for line in code.splitlines()
    ]
    spans = [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", FENCED_BLOCK.sub("", text))]
    pattern = r"""(?:^|(?<=[ (])|(?<=bin/))covey ((?:"[^"]*"|[^#<>)"])*)"""
    commands = (command for snippet in lines + spans for command in re.findall(pattern, snippet))
    return [command.partition(" | ")[0] for command in commands if command not in _NON_COMMANDS]
