"""The `kvplug` command, one file a subcommand."""
