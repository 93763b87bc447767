"""Shows a notification on the user's desktop."""

import html
import os
import subprocess
import sys

from covey.errors import CoveyError

_TIMEOUT_SECONDS = 10
_APPLESCRIPT = "on run argv\ndisplay notification (item 3 of argv) with title (item 2 of argv)\nend run"
# Windows shows a toast only for a registered application, so this uses PowerShell's id.
_POWERSHELL_SCRIPT = r"""
$ErrorActionPreference = 'Stop'
$manager = [Windows.UI.Notifications.ToastNotificationManager, Windows.UI.Notifications, ContentType = WindowsRuntime]
$xml = $manager::GetTemplateContent('ToastText02')
$lines = $xml.GetElementsByTagName('text')
$lines.Item(0).InnerText = $env:NOTIFICATION_TITLE
$lines.Item(1).InnerText = $env:NOTIFICATION_BODY
$application = '{1AC14E77-02E7-4E5D-B744-2EB1AE5198B7}\WindowsPowerShell\v1.0\powershell.exe'
$manager::CreateToastNotifier($application).Show([Windows.UI.Notifications.ToastNotification]::new($xml))
"""  # noqa: E501 - a type literal cannot be wrapped


def has_desktop_session() -> bool:
    """Return False if there is certainly no desktop, as on a server with no session bus."""
    return sys.platform in ("darwin", "win32") or bool(_find_session_bus())


def show_notification(title: str, body: str) -> None:
    """Raise CoveyError if it cannot be shown. The texts are data, and never part of a script."""
    if sys.platform == "darwin":
        # osascript would read a first argument that starts with "-" as an option.
        _run_program(["osascript", "-e", _APPLESCRIPT, "covey", title, body], {})
    elif sys.platform == "win32":
        command = ["powershell", "-NoProfile", "-NonInteractive", "-Command", _POWERSHELL_SCRIPT]
        _run_program(command, {"NOTIFICATION_TITLE": title, "NOTIFICATION_BODY": body})
    else:
        _call_notification_server(title, body)


def _find_session_bus() -> str:
    if sys.platform == "win32":
        return ""
    import pwd

    if address := os.environ.get("DBUS_SESSION_BUS_ADDRESS"):
        return address
    directory = os.environ.get("XDG_RUNTIME_DIR", "")
    # Some MCP clients remove both variables. A process with another HOME is not part of the user's session.
    try:
        if not directory and os.environ.get("HOME") == pwd.getpwuid(os.getuid()).pw_dir:
            directory = f"/run/user/{os.getuid()}"
    except KeyError:
        return ""
    return f"unix:path={directory}/bus" if directory and os.path.exists(f"{directory}/bus") else ""


def _call_notification_server(title: str, body: str) -> None:
    from jeepney import DBusAddress, DBusErrorResponse, new_method_call
    from jeepney.io.blocking import open_dbus_connection
    from jeepney.wrappers import unwrap_msg

    if not (bus_address := _find_session_bus()):
        raise CoveyError("The node has no desktop session.", code="no_desktop")
    name = "org.freedesktop.Notifications"
    server = DBusAddress("/org/freedesktop/Notifications", bus_name=name, interface=name)
    try:
        with open_dbus_connection(bus_address, auth_timeout=_TIMEOUT_SECONDS) as connection:
            request = new_method_call(server, "GetCapabilities")
            (capabilities,) = unwrap_msg(connection.send_and_get_reply(request, timeout=_TIMEOUT_SECONDS))
            body = html.escape(body, quote=False) if "body-markup" in capabilities else body
            request = new_method_call(
                server, "Notify", "susssasa{sv}i", ("Covey", 0, "", title, body, [], {}, -1)
            )
            unwrap_msg(connection.send_and_get_reply(request, timeout=_TIMEOUT_SECONDS))
    except DBusErrorResponse as error:
        raise CoveyError(f"No notification server answered: {error.name}.", code="no_desktop") from None
    # jeepney raises RuntimeError for an address that is not a Unix socket.
    except (OSError, RuntimeError, ValueError) as error:
        raise CoveyError(f"The session bus cannot be used: {error!r}.", code="no_desktop") from None


def _run_program(command: list[str], variables: dict[str, str]) -> None:
    try:
        result = subprocess.run(
            command,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CoveyError(f"{command[0]} did not run: {type(error).__name__}.", code="no_desktop") from None
    if result.returncode:
        reason = " ".join(result.stderr.decode(errors="replace").split())[:200]
        raise CoveyError(f"{command[0]} failed: {reason}", code="no_desktop")
