"""Graphs of models and functions, run over a stream of rows. Read graph, schedule, run, executors, then resume."""
