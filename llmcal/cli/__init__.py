"""The command line: parse, call, print."""

from llmcal.cli.entry import main

__all__ = ["main"]
