"""Authentication, users, nodes, organisations and reputation."""
