"""The vocabulary of quantization: what a weight's spec is, the grid that it lies on, and how its codes are packed."""
