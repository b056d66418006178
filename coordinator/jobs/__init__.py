"""The job queue: every change to a job's state, and which pipeline runs which job."""
