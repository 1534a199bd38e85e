"""What a run or a sweep leaves to read: JSON, terminal tables, HTML and CSV."""
