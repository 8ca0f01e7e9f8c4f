"""Compute what several prompts share only once."""
