"""Graphs of models and functions, run over a stream of rows. Read step, graph, rows, schedule, then run."""
