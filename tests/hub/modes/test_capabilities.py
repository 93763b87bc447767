"""Code outside `covey.hub.modes` reads a mode's capabilities, never its name."""

import ast
import re
from pathlib import Path

import pytest

import covey.hub
from covey.hub.modes.registry import MODES

HUB_DIRECTORY = Path(covey.hub.__file__).parent
MODE_FIELDS = ("mode", "strategy")


def list_name_uses(source):
    """Return the lines of `source` that test against a mode's name, or pass one as a mode."""

    def has_name(node):
        if isinstance(node, ast.Tuple | ast.List | ast.Set):
            return any(map(has_name, node.elts))
        return isinstance(node, ast.Constant) and node.value in MODES

    def uses_name(node):
        match node:
            case ast.Compare():
                operands = [node.left, *node.comparators]
                return any(has_name(item) or ast.unparse(item).endswith("MODE.name") for item in operands)
            case ast.MatchValue(value) | ast.Assign(value=value):
                return has_name(value)
            case ast.keyword(str(name), value):
                return name.endswith(MODE_FIELDS) and has_name(value)
            case ast.Dict(keys):
                return sum(map(has_name, keys)) > 1
            case ast.Call(ast.Attribute(attr="in_" | "not_in"), arguments):
                return any(map(has_name, arguments))
        return False

    return [node.lineno for node in ast.walk(ast.parse(source)) if uses_name(node)]


@pytest.mark.parametrize(
    "source",
    [
        'run.mode == "session"',
        'run.mode in ("chat", "order")',
        "run.mode != session.MODE.name",
        'PANELS = ("diverge", "deliberation")',
        'runs.c.mode.not_in(["chat"])',
        'start_run(fixed_mode="chat")',
        '{("pdri", "building"): 1, ("single", "building"): 2}',
        'match run.mode:\n    case "pdri": pass',
    ],
)
def test_checker_detects_mode_name(source):
    assert list_name_uses(source)


def test_no_module_outside_modes_compares_mode_name():
    # A migration must not depend on the current modes, so it compares stored names.
    exempt_directories = (HUB_DIRECTORY / "modes", HUB_DIRECTORY / "db" / "migrations" / "versions")
    paths = [path for path in HUB_DIRECTORY.rglob("*.py") if path.parent not in exempt_directories]
    assert paths
    assert [(path.name, line) for path in paths for line in list_name_uses(path.read_text("utf-8"))] == []


def test_no_template_compares_mode_name():
    pattern = re.compile(rf"""(==|!=|\bin)\s*[(\[]?["']({"|".join(MODES)})["']""")
    paths = list(HUB_DIRECTORY.rglob("*.html"))
    assert paths
    assert [path.name for path in paths if pattern.search(path.read_text("utf-8"))] == []
