"""Generation on awq's own decoder, paged cache and sampler.

The core knows nothing of transformers. `generation.Engine` takes `weights.ModelWeights` and any number of
`request.Request`s, and a step goes from `scheduler` through `runner` and `model` to `sampler`. `mirror` puts a
transformers model on the core.
"""
