from contextlib import suppress

import psutil

from moebus.providers.recorder import CallRecorder


def build_minimal_context(call_cache=None):
    """Build a call recorder that supports only non-model calls."""
    return CallRecorder(None, None, None, float("inf"), call_cache)


def find_child_processes(command_substring):
    """Return the live child processes whose command line contains `command_substring`."""
    matches = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            matches += [child] if command_substring in " ".join(child.cmdline()) else []
    return matches
