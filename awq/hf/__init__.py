"""Models as transformers builds them. All that depends on its release is here, or in the engine's adapter."""
