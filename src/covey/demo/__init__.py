"""`covey demo`: real nodes and scripted agents, in temporary directories."""
