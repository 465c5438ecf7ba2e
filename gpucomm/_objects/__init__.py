"""Pickled objects, with their device arrays out of band."""
