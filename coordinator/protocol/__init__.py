"""From the text of a request to token ids, and from token ids to the text of a reply. No store, and no sockets."""
