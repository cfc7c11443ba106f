"""Shift the wall clock of every Python process that has this directory on PYTHONPATH by CLOCK_OFFSET_S seconds."""

import os
import time

import time_machine

if offset := os.environ.get("CLOCK_OFFSET_S"):
    time_machine.travel(time.time() + float(offset)).start()
