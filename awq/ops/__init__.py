"""The kernels as `torch.library` ops, each beside its PyTorch reference."""
