"""One harness for timing every op beside its peers."""
