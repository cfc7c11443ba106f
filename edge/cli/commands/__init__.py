"""One module for each `moebus` command."""
