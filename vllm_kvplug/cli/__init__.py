"""The `kvplug` command, with one file per subcommand."""
