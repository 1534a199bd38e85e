"""Reading, writing and partitioning Relax functions."""
