"""Tokens to action chunks."""
