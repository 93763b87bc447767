"""The node process: its lifecycle, local socket and network services."""
