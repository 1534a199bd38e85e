"""Scoring and timing the engines."""
