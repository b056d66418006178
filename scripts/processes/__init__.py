"""Coordinators and workers as child processes, for `towline serve` and `towline launch`."""
