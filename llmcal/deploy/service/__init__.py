"""The HTTP service. Its libraries come with the extra `serve`."""
