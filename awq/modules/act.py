"""Where transformers 4 looks for AutoAWQ's scaled activation."""

from awq.modules.scaled_activation import ScaledActivation

__all__ = ["ScaledActivation"]
