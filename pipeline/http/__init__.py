"""The HTTP application of every command that listens."""
