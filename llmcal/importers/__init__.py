"""Other tools' outputs, read as Scores."""
