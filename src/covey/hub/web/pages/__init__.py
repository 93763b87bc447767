"""Page handlers. Importing a module here registers its pages."""

from covey.hub.web.pages import account, bounties, diffs, directory, knowledge, orgs, recipes, sidebar, swarm
from covey.hub.web.routing import PAGES

__all__ = [
    "PAGES",
    "account",
    "bounties",
    "diffs",
    "directory",
    "knowledge",
    "orgs",
    "recipes",
    "sidebar",
    "swarm",
]
