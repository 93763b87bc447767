"""What the nodes of one run share: a team, messages, files and traces."""
