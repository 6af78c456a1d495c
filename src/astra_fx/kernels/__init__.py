"""Packed weights, the operator that multiplies by them, and its kernels for each device."""
