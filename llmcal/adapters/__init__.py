"""Adapters turn requests into log-probabilities. torch is imported only when a model is opened."""
