"""Segments and steps, and running them."""
