"""Drivers: the ways of running one turn of an agent."""
