"""Checkpoint formats. Each converts to and from the plain form in `plain`."""
