"""Collection of layer input statistics from calibration batches."""
