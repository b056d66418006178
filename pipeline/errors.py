"""What can go wrong for one sequence. `model/errors.py` has what can for a model."""


class SequenceError(Exception):
    """One sequence cannot go on. Its job fails, and its batch mates are not affected."""
