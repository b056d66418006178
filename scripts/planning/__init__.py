"""The parts of `towline plan`, which shows how a model would be split."""
