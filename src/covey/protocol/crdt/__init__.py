"""The replicated data types: registers, add-wins sets, leases and tasks."""
