"""Statistics: arrays in, numbers out. Nothing here needs a model."""
