"""From Scores to a report's figures and verdicts."""
