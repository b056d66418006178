"""The `towline` command. Start in `commands/`, which declares each subcommand and calls the other modules."""
