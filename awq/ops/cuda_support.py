"""Whether this build's CUDA kernels can run on a device, and what to do if they can't."""

import torch

from awq import _native
from awq.errors import KernelError

OLDEST_CARD = (7, 5)


def version_text(version: int) -> str:
    """CUDA writes 12.1 as 12010."""
    return f"{version // 1000}.{version % 1000 // 10}"


def device_code(device: torch.device) -> str:
    """The architecture of the code that the device will run, such as "80" or "90a"."""
    if device.type != "cuda" or torch.version.hip:
        kind = "AMD" if device.type == "cuda" else device.type
        raise KernelError(f"awq has no kernels for {kind} devices. Move the model to the CPU or an NVIDIA GPU.")
    native = _native.load("cuda")
    try:
        return native.device_code(device.index)
    except RuntimeError as error:
        name, capability = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
        fix = remedy(str(error), capability, native.TOOLKIT, native.driver_version(), native.ARCHITECTURES)
        raise KernelError(f"awq's CUDA kernels can't run on {name}: {error}. {fix}") from None


def remedy(error: str, capability: tuple[int, int], toolkit: int, driver: int, architectures: str) -> str:
    card = "{}.{}".format(*capability)
    if capability < OLDEST_CARD:
        return f"Its compute capability is {card}, and awq needs 7.5 or later. Use the CPU."
    if driver // 1000 < toolkit // 1000 or "UnsupportedPtxVersion" in error:
        return (
            f"They were built with CUDA {version_text(toolkit)}, and the driver runs up to {version_text(driver)}. "
            "Update the driver, or install an awq wheel for an older CUDA."
        )
    if "NoKernelImage" in error or "InvalidDeviceFunction" in error:
        return (
            f"This build has code for {architectures}, and the card is {card}. "
            f"Install a released wheel, or build with TORCH_CUDA_ARCH_LIST={card}."
        )
    return "Check the card and its free memory with nvidia-smi."
