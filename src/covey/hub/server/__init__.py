"""Assembles and runs a hub process: the ASGI application, health checks and the job runner."""
