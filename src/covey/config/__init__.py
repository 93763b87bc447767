"""The state directory and the settings stored in it."""
