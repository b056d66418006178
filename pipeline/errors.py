class SequenceError(Exception):
    """One sequence cannot go on. Its job fails, and its batch mates are not affected."""
