"""Notifications to a user: on the desktop, and through Apprise."""
