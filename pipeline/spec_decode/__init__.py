"""Speculative decoding: who proposes draft tokens, and which drafts are worth sending."""
