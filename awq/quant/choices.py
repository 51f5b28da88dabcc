"""The settings that a user chooses among. This module imports no torch, so that `awq --help` is quick."""

PER_CHANNEL = -1  # as a group size: one group for each output
BITS = (2, 3, 4, 5, 6, 8)  # the widths that have kernels
UNQUANTIZED = 16  # as a width
GROUP_SIZES = (128, 64, 32)  # in order of preference

W4A16, W4A8, W4A4 = "w4a16", "w4a8", "w4a4"
SCHEMES = {W4A16: None, W4A8: 8, W4A4: 4}  # the bits to which each rounds a layer's inputs

AWQ, COMPRESSED_TENSORS = OUTPUT_FORMATS = ("awq", "compressed-tensors")  # the values of --format
DENSE = "dense"  # a further one, for `awq convert`
