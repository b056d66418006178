"""The database: jobs, batches, files and the cluster's state, in SQLite or PostgreSQL."""
