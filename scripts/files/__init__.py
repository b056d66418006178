"""`towline submit --file`: reading prompts, running them, and writing answers so that a rerun can go on."""
