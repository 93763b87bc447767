"""The hub's web UI. Pages read through the API's route handlers, and forms post to the API."""
