"""The replicated state: the set of signed ops, the shared document derived from it, and the event journal."""
