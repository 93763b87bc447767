"""Modes: the pure state machines that drive a run."""
