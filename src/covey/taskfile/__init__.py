"""Reads task files, of Covey and of other tools, and imports them into the backlog."""
