"""Relax passes that turn a float model into an integer one."""
