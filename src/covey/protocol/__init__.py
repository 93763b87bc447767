"""The wire protocol and merge rules. Pure: time and randomness are passed as arguments."""
