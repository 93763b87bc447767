"""Runs git: checkouts, commits and the pool of worktrees."""
