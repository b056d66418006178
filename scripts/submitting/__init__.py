"""The parts of `towline submit`: one job, or a file of prompts with resumable output."""
