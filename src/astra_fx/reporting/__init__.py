"""Reports and their plots."""
