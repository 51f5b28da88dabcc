"""A run's result, and what is said about it: the verdict, the model card and the HTML page."""
