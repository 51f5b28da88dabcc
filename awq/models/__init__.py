"""Models as transformers builds them: reading and writing them, and finding their structure."""
