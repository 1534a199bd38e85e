"""Searching for faster schedules by measuring them on the device, and remembering the winners."""
