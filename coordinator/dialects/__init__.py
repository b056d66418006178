"""How each family of models writes tool calls and reasoning, and the parser that reads them from a reply."""
