"""Images and their labels, from folders to batches."""
