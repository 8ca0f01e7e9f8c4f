"""Users' tables and YAML, in and out."""
