"""The record in the middle, what produced it, and where it is stored."""
