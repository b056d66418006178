"""The relay, for neighbours of which neither can dial the other."""
