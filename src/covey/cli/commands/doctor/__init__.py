"""`covey doctor` and its checks."""
