"""FX passes, one per file. Analysis passes modify neither the graph nor the model."""
