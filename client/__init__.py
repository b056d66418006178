"""What users import to talk to a coordinator. Never imports torch."""
