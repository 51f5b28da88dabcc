"""Generation on awq's own decoder, cache and sampler. `generate.Engine` is the way in."""
