"""Merges completed tasks into the target branch, which only ever moves to a tree that passed the check."""
