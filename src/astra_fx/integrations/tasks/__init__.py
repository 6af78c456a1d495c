"""One module per task, which defines its columns, its preprocessing and its metrics."""
