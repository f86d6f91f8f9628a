"""The subcommands of `moeray`, one to a file."""
