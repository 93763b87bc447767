"""The built-in worker that runs the hub's planning, review and merge tasks on the configured LLM."""
