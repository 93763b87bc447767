"""One module or package for each group of `covey` commands."""
