"""Sends to an Apprise URL. No error contains a part of the URL."""

import logging
import re
import urllib.parse
from typing import TYPE_CHECKING

from covey.config.extras import make_missing_extra_error
from covey.errors import CoveyError
from covey.notifications.targets import Target

if TYPE_CHECKING:
    from apprise import Apprise

_TIMEOUT_SECONDS = 20
_MAX_REASON_LENGTH = 200


def create_client(target: Target) -> Apprise:
    """Raise CoveyError if Apprise is not installed, or does not accept the URL of `target`."""
    try:
        import apprise
    except ModuleNotFoundError:
        raise make_missing_extra_error("notify_url", "notify") from None
    logging.getLogger("apprise").propagate = False
    # By default, messages refer to icons on Apprise's own host.
    asset = apprise.AppriseAsset(
        app_id="Covey", app_desc="Covey", app_url="", image_url_mask="", image_url_logo="", language="en"
    )
    client = apprise.Apprise(asset=asset)
    if not client.add([target.url]):
        raise CoveyError(
            f"Apprise does not accept {target.name}.",
            code="invalid_setting",
            hint="Use a URL in Apprise's format, such as ntfys://HOST/TOPIC or jsons://HOST/PATH.",
        )
    return client


def send_message(target: Target, title: str, body: str) -> None:
    """Raise CoveyError unless `target` has accepted the message."""
    client = create_client(target)
    with client.notify(body, title, body_format="text", timeout=_TIMEOUT_SECONDS) as result:
        if result:
            return
        if result.timeout_count:
            raise CoveyError(f"It did not answer in {_TIMEOUT_SECONDS} s.", code="notification_failed")
        reasons = [entry.message for entry in result.logs() if entry.level in ("WARNING", "ERROR")]
    reason = _remove_url_parts(reasons[0], target.url) if reasons else "Apprise gave no reason."
    raise CoveyError(reason[:_MAX_REASON_LENGTH], code="notification_failed")


def _remove_url_parts(text: str, url: str) -> str:
    """Apprise's plugins quote hosts, topics and tokens in their warnings."""
    location = url.partition("://")[2]
    words = {word for form in (location, urllib.parse.unquote(location)) for word in re.findall(r"\w+", form)}
    hidden_words = {word.lower() for word in words}
    return re.sub(r"\w+", lambda match: "*" if match[0].lower() in hidden_words else match[0], text)
