"""The parts of `towline chat`."""
