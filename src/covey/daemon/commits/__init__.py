"""Moves tasks' commits between the initialised clones of paired nodes."""
