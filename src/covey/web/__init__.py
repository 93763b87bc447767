"""What the pages of the node and of the hub share: static files, templates and request protections."""
