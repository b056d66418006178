"""OpenAI's protocol: from a request to token ids, and from token ids to a reply. No store, and no sockets."""
