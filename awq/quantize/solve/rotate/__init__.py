"""The Kronecker transforms of W4A8 and W4A4."""
