"""Generation on awq's own decoder, KV cache and sampler.

The core knows nothing of transformers. `generation.Engine` takes `weights.ModelWeights` and a `request.Request`, and a
decode step goes from `runner` through `model` to `sampler`. `mirror` puts a transformers model on the core.
"""
