"""Garbage collector thresholds for a long-running process."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

GEN0_THRESHOLD = 20_000  # at the default of 2,000, collections take a quarter of the time to parse a long conversation
# Generation 1 is collected early, which keeps pauses short. Full collections stay as rare as by default.
OLDER_THRESHOLDS = 1, 50


@contextmanager
def tune_garbage_collector() -> Iterator[None]:
    """Enter this after start-up: it freezes the existing long-lived objects, so the collector skips them."""
    previous_thresholds = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(GEN0_THRESHOLD, *OLDER_THRESHOLDS)
    try:
        yield
    finally:
        gc.set_threshold(*previous_thresholds)
        gc.unfreeze()
