"""Migrations for the pickles and the exported programs that earlier releases wrote."""
