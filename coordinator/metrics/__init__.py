"""What is counted, measured and logged. No decision depends on it."""
