"""The views in which a user supervises: `covey top`, the list of work, what needs the user, and the team."""
