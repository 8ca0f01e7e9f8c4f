"""Built-in task definitions, shipped as `llmcal.tasks`."""
