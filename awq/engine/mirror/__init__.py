"""The adapter between transformers and the engine's core. `generate.MirroredEngine` is the way in."""
