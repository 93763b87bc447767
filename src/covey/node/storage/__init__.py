"""The SQLite database, its migrations and the disk quota."""
