"""The transcript of each attempt: a bounded file on the machine that ran it."""
