"""Jobs: their state, every change to it, and which pipeline runs which."""
