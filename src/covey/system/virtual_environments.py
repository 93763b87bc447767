"""The names that Python's virtual environments use on this system."""

import sys

SCRIPTS_DIRECTORY = "Scripts" if sys.platform == "win32" else "bin"
PYTHON_COMMAND = "python" if sys.platform == "win32" else "python3"
