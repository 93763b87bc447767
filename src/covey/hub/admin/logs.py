"""Logging configuration: JSON Lines, or plain text on a terminal."""

import logging
import sys

import msgspec

from covey.config.hub_settings import HubSettings
from covey.hub.conversions import encode_json, format_time

_STANDARD_ATTRIBUTES = frozenset([*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"])


class JsonLinesFormatter(logging.Formatter):
    """Formats a log record, with its extra fields, as one JSON object."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": format_time(round(record.created * 1000)),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        entry |= {name: getattr(record, name) for name in sorted(vars(record).keys() - _STANDARD_ATTRIBUTES)}
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return encode_json(msgspec.to_builtins(entry, enc_hook=repr)).decode()


def configure_logging(settings: HubSettings) -> None:
    handler = logging.StreamHandler()
    as_text = settings.hub_log_format == "text" or (settings.hub_log_format == "auto" and sys.stderr.isatty())
    handler.setFormatter(
        logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s")
        if as_text
        else JsonLinesFormatter()
    )
    logging.logThreads = logging.logMultiprocessing = False
    logging.basicConfig(handlers=[handler])
    logging.getLogger("covey.hub").setLevel(settings.hub_log_level.upper())
