"""The options that several commands take, and their parsing."""
