"""The rule that decides which tests need POSIX, and are skipped on Windows."""

import functools
import inspect
import types

_POSIX_NAMES = frozenset(
    {
        *("SIGCONT", "SIGHUP", "SIGINT", "SIGKILL", "SIGSTOP", "SIGTERM", "killpg", "fork", "resource"),
        *("chmod", "chown", "st_mode", "geteuid", "setuid", "mkfifo", "symlink", "symlink_to"),
    }
)
POSIX_PROGRAMS = frozenset({"sh", "/bin/sh", "bash", "zsh", "fish", "tmux", "unshare"})


def needs_posix(item):
    """Return whether the test `item` is marked `posix`, or uses signals, modes, symbolic links or a shell.

    That includes its fixtures, and the functions and constructors under tests/ that either one names.
    """
    fixtures = (definitions[-1].func for definitions in item._fixtureinfo.name2fixturedefs.values())
    return bool(item.get_closest_marker("posix")) or any(map(_uses_posix, [item.function, *fixtures]))


@functools.cache
def _uses_posix(root_function):
    pending, visited = [root_function], set()
    while pending:
        value = pending.pop()
        if isinstance(value, str) and (value in POSIX_PROGRAMS or value.startswith("#!")):
            return True
        if not callable(value) or not isinstance(value, type | types.FunctionType):
            continue
        function = inspect.unwrap(value.__init__ if isinstance(value, type) else value)
        if function in visited or not getattr(function, "__module__", "").startswith("tests."):
            continue
        visited.add(function)
        for code in _iter_code_objects(function.__code__):
            if _POSIX_NAMES.intersection(code.co_names):
                return True
            pending += [function.__globals__.get(name) for name in code.co_names]
            for constant in code.co_consts:
                pending += constant if isinstance(constant, tuple) else [constant]
    return False


def _iter_code_objects(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iter_code_objects(constant)
