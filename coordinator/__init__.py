"""The HTTP API, the job store and cluster membership. Never imports torch."""
