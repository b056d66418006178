"""The last stage's work after its layers: the LM head, sampling, logprobs, grammars and stops."""
