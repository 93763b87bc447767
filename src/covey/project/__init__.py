"""A repository's `covey.toml`: its detection, its local approval, and running its set-up and check."""
