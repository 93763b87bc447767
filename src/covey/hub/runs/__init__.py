"""Runs and their task graph, which every mode shares."""
