"""Turns Python functions into vectorised machine code, and runs lists of them on several threads."""
