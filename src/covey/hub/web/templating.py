"""The hub's Jinja environment and its filters."""

import msgspec

from covey.hub.conversions import to_credits
from covey.hub.identity import tiers
from covey.hub.web import labels, timeline
from covey.hub.web.pages import diffs
from covey.hubclient.accounts import Policy
from covey.web.templating import create_environment, format_number

templates = create_environment("covey.hub.web")
templates.filters |= {
    "credits": format_number,
    "money": lambda amount: f"{amount:,.2f}".replace("-", "−"),
    "cents": to_credits,
    "humanize": labels.humanize_name,
}
templates.globals |= {
    "diffs": diffs,
    "timeline": timeline,
    "labels": labels,
    "extra_styles": ["hub"],
    "extra_scripts": ["attachments", "plan-editor"],
    "policy_limits": msgspec.json.schema(Policy)["$defs"]["Policy"]["properties"],
    "tiers": list(tiers.TIERS),
}
