"""Ready-made runs, shipped as `llmcal.configs`."""
