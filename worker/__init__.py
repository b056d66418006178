"""The daemon that holds one stage of a pipeline."""
