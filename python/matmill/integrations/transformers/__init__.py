"""Transformers' own loading, and its choice of how experts run."""
