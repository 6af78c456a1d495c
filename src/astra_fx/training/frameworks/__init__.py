"""Integration with training frameworks and learning-rate schedulers."""
