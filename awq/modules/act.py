"""The one place where an AutoAWQ checkpoint changes a model's structure."""

from torch import Tensor, nn


class ScaledActivation(nn.Module):
    """An activation whose output is divided per channel, where AutoAWQ folded scales that no weight could take."""

    def __init__(self, module: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.act = module
        self.scales = nn.Parameter(scales.detach(), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(x) / self.scales
