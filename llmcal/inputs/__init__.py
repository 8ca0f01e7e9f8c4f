"""Readers of the files that users write: tables, answer columns and YAML."""
