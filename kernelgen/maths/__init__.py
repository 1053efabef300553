"""Elementwise functions as plain arithmetic in the vector language."""
