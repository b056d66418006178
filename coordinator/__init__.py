"""The HTTP API, the job store and membership. Never imports torch."""
