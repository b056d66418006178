"""The parts of `towline submit`: one job, or a file of prompts whose answers are written so that a rerun can go on."""
