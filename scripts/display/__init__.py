"""Renders jobs and the cluster for a terminal."""
