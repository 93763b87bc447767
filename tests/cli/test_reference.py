from pathlib import Path

from covey.cli.reference import regenerate_reference


def test_command_reference_is_current():
    page = (Path(__file__).parents[2] / "docs/reference/commands.md").read_text("utf-8")
    assert page == regenerate_reference(page), "run: python -m covey.cli.reference docs/reference/commands.md"
