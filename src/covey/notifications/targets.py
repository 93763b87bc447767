"""Where notifications go, according to the settings."""

import hashlib
import re

import msgspec

from covey.config.node_settings import NodeSettings

_SCHEME = r"[A-Za-z][A-Za-z0-9]{1,19}(?=://)"


class Target(msgspec.Struct, frozen=True):
    """The desktop if `url` is empty. Any part of `url` may be a secret, so only `name` is ever shown."""

    name: str
    url: str = ""

    @property
    def target_id(self) -> str:
        return hashlib.sha256(self.url.encode(errors="replace")).hexdigest()[:16] if self.url else "desktop"


def list_targets(settings: NodeSettings) -> list[Target]:
    return [Target("desktop")] * settings.notify_desktop + parse_url_targets(settings.notify_url)


def parse_url_targets(setting_value: str) -> list[Target]:
    """Split `setting_value` only where another URL starts, since one URL can contain commas."""
    urls = dict.fromkeys(filter(None, re.split(rf"[\s,]+(?={_SCHEME})", setting_value.strip(", \t\r\n"))))
    targets = []
    for number, url in enumerate(urls, 1):
        scheme = match[0] if (match := re.match(_SCHEME, url)) else "no scheme"
        targets.append(Target(f"notify_url{f' {number}' * (len(urls) > 1)} ({scheme})", url))
    return targets
