"""Batches: from a file of requests, through jobs, to files of results."""
