"""External programs that some tests need."""

import os
import shutil
import sys
import sysconfig

import pytest

from tests.support.platforms import POSIX_PROGRAMS

COVEY_EXECUTABLE = shutil.which("covey", path=sysconfig.get_path("scripts"))


def skip_missing(requirement):
    """Skip the test because `requirement` is missing. CI installs everything, so there the test fails
    instead.
    """
    if os.environ.get("CI"):
        pytest.fail(f"{requirement} is missing in CI")
    pytest.skip(f"needs {requirement}")


def require_program(name, path=None):
    # This covers the methods of harnesses, which `needs_posix` does not follow.
    if sys.platform == "win32" and name in POSIX_PROGRAMS:
        pytest.skip("needs POSIX")
    return shutil.which(name, path=path) or skip_missing(name)
