"""Questions in, Scores out."""
