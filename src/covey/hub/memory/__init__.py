"""Knowledge that the swarm retains between runs."""
