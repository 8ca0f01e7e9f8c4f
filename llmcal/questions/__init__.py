"""From task definitions and users' files to questions and their prompt format."""
