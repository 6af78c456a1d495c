"""Readers for the text, image and audio data that ``--data`` names."""
