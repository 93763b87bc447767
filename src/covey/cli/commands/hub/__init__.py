"""`covey hub`: server administration, backups and this node's membership."""
