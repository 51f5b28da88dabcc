"""The settings that a user chooses among. This module imports no torch, so that `awq --help` is quick."""

PER_CHANNEL = -1  # as a group size: one group for each output
BITS = (2, 3, 4, 5, 6, 8)  # the widths that have kernels
UNQUANTIZED = 16  # as a width
GROUP_SIZES = (128, 64, 32)  # in order of preference

W4A16, W4A8, W4A4 = "w4a16", "w4a8", "w4a4"
SCHEMES = {W4A16: None, W4A8: 8, W4A4: 4}  # the bits to which each rounds a layer's inputs

AWQ, COMPRESSED_TENSORS, GPTQ = OUTPUT_FORMATS = ("awq", "compressed-tensors", "gptq")  # the values of --format
DENSE = "dense"  # a further one, for `awq convert`

GGUF, GGUF_SUFFIX = "gguf", ".gguf"  # another, which is one file
# llama.cpp's names for its mixes of types, and the short ones that it also takes.
GGUF_MIXES = (
    *("Q2_K_S", "Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1", "Q4_K_S", "Q4_K_M"),
    *("Q5_0", "Q5_1", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0"),
)
GGUF_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}
USUAL_MIX = "Q4_K_M"


def is_gguf(path: object) -> bool:
    return str(path).lower().endswith(GGUF_SUFFIX)
