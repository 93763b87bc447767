"""`covey work`: takes tasks, runs an agent on each, and commits, checks and publishes its work."""
