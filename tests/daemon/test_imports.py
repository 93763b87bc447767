import subprocess
import sys


def test_node_startup_does_not_import_mcp_sdk_or_web_libraries():
    script = "import sys, covey.daemon.lifecycle; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert {
        "covey.node.node",
        "mcp_types",
        "pydantic",
        "jinja2",
        "starlette",
        "uvicorn",
        "apprise",
        "jeepney",
    } & set(loaded.stdout.split()) == {"covey.node.node"}
