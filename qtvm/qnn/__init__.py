"""Operators that Relax lacks, each defined once in plain Relax arithmetic."""
