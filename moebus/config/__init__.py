"""The schemas of moebus.yaml, templates and profiles, and their loader."""
