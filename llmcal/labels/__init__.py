"""People's labels: sheets out, keys in, and the one way to mark an answer right or wrong."""
