"""The node's side of client hooks: mail delivery, wake-ups and edit checks."""
