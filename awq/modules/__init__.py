"""`nn.Module`s over the ops."""
