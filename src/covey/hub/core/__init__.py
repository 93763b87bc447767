"""The hub's core services: transactions, events, jobs, the ledger and matching."""
