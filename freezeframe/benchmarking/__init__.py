"""`freezeframe bench`: how fast a config trains on this machine, and what holds it back."""
