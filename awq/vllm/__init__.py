"""awq's kernels inside vLLM. Only `_awq_vllm` imports this, and only if the flag is given.

configs  which layers are quantized and how, by vLLM's own reading of the checkpoint's settings
shard    one rank's part of a layer: its tensors as vLLM loads them, and then the packed words in their place
linear   linear layers, the head and the embedding
experts  routed experts
fusion   the norms and gates beside the matmuls, where vLLM compiles the model
"""
