"""The `towline` command. Start in `commands/`: the other folders hold the parts of those files."""
