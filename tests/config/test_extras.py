import shlex
import sys

import pytest

from covey.config.extras import make_missing_extra_error


@pytest.mark.parametrize(
    ("has_pip", "installer"),
    [
        (True, ["/my env/python", "-m", "pip", "install"]),
        (False, ["uv", "pip", "install", "--python", "/my env/python"]),
    ],
)
def test_install_command_targets_current_interpreter(monkeypatch, has_pip, installer):
    monkeypatch.setattr(sys, "executable", "/my env/python")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: has_pip)
    error_message, _, command = str(make_missing_extra_error("The hub", "hub")).partition(" Run: ")
    assert (error_message, shlex.split(command)) == (
        "The hub needs the hub extra.",
        [*installer, "covey[hub]"],
    )
