"""Hugging Face models in this process. No other folder imports torch."""
