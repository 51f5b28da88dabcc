"""What each layer's errors do to the whole model's KL, from one pass forward through the original and one back."""
