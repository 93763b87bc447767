"""Hub operations: cross-process notifications, logging, retention and backups."""
