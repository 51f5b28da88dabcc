"""Finding a model's structure by running it."""
