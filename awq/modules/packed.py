"""What the modules over packed weights share: moves between devices, fp32 scales, and the state dict."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from awq.errors import AWQError
from awq.formats.base import Format
from awq.formats.plain import QuantizedWeight
from awq.ops import w4a16
from awq.ops.w4a16 import PackedWeight
from awq.quant.spec import Shape, WeightSpec

Form = tuple[WeightSpec, Shape]
Self = TypeVar("Self", bound="PackedModule")


class PackedModule(nn.Module):
    """A module that holds its weights once, in its device's kernel layout. Its state dict is in `format`.

    The words of each packed weight are a buffer, so that torch and accelerate move them. Whatever changes them does so
    only at its end, so the module stays whole if memory runs out or a state dict is refused.
    """

    format: Format
    scale_rest: Tensor | None  # what packing rounds off fp32 scales; see `split_scales`
    may_round_inputs = False  # in the engine on a CPU, as `w4a16.linear` describes

    def _stored_layers(self) -> dict[str, Form]:
        """The layers in the state dict, by the prefix of their tensors' names within the module."""
        raise NotImplementedError

    def _weights(self) -> Iterable[QuantizedWeight]:
        """The exact weight of each of `_stored_layers`."""
        raise NotImplementedError

    def _stored_tensors(self) -> dict[str, Tensor]:
        """The state dict's other tensors, where they are views of a buffer that it doesn't hold as it is."""
        return {}

    def _pack(self, weights: Iterator[QuantizedWeight]) -> None:
        """Takes a new weight for each of `_stored_layers`, and ends in `_hold`."""
        raise NotImplementedError

    def _hold(self, packed: Mapping[str, PackedWeight], **others: Tensor | None) -> None:
        """Makes buffers of the packed weights, and of the tensors that go with them."""
        for name, tensor in ({name: weight.words for name, weight in packed.items()} | others).items():
            self.register_buffer(name, tensor, persistent=tensor is None)  # else accelerate tries to move a None
        self._forms = {name: (weight.spec, weight.shape) for name, weight in packed.items()}
        self._has_cpu_layout = all(weight.words.is_cpu for weight in packed.values())

    def _packed(self, name: str) -> PackedWeight:
        """One of the packed weights, in the layout of the device that it is on now."""
        words: Any = self._buffers[name]  # Module.__getattr__ would add a tenth to the cost of a call
        if words.is_cpu is not self._has_cpu_layout:  # accelerate moves buffers one by one, past `_apply`
            self._repack(words.device)
            words = self._buffers[name]
        spec, shape = self._forms[name]
        return PackedWeight(words, spec, shape)

    def _repack(self, device: torch.device) -> None:
        """Changes the layout to that of a device of the other kind, and moves the packed weights there."""
        packed = {name: PackedWeight(self.get_buffer(name), *form) for name, form in self._forms.items()}
        source = self._words().device
        if (source.type == "cpu") is not self._has_cpu_layout:  # a layout is read on its own kind of device
            source = torch.device("cpu" if self._has_cpu_layout else "cuda")
        self._hold({name: w4a16.repack(weight, source, device) for name, weight in packed.items()})

    def _words(self) -> Tensor:
        return self.get_buffer(next(iter(self._forms)))

    def _apply(self: Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The hook behind `.to()`, `.cuda()` and the like: another kind of device has another layout."""
        device = fn(self._words().new_empty(0)).device
        if (device.type == "cpu") is not self._has_cpu_layout:
            self._repack(device)
        super()._apply(fn, recurse)
        w4a16.cuda.settle(self._words())  # it waits for the stream, and so for every buffer
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for layer, weight in zip(self._stored_layers(), self._weights(), strict=True):
            destination.update({prefix + layer + name: part for name, part in self.format.pack(weight).items()})
        destination.update({prefix + name: view.clone() for name, view in self._stored_tensors().items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        forms = {prefix + layer: form for layer, form in self._stored_layers().items()}
        layouts = {layer: self.format.layout(*form) for layer, form in forms.items()}
        parts = {layer + name: part for layer, layout in layouts.items() for name, part in layout.items()}

        def read(layer: str) -> QuantizedWeight:
            found = {name: state_dict[layer + name] for name in layouts[layer] if layer + name in state_dict}
            tensors = {name: tensor.to(self._words().device) for name, tensor in found.items()}
            return self.format.unpack(tensors, *forms[layer])

        shapes = {prefix + name: view.shape for name, view in self._stored_tensors().items()}
        required = [*(key for key, part in parts.items() if part.required), *shapes]
        if missing := [key for key in required if key not in state_dict]:
            missing_keys.extend(missing)
        elif wrong := next((key for key, shape in shapes.items() if state_dict[key].shape != shape), None):
            error_msgs.append(
                f"{wrong} is {list(state_dict[wrong].shape)}, where the model needs {list(shapes[wrong])}."
            )
        else:
            try:
                self._pack(map(read, forms))
            except AWQError as error:
                error_msgs.append(f"{prefix.rstrip('.')}: {error}")
            else:
                for name, view in self._stored_tensors().items():
                    view.copy_(state_dict[prefix + name].detach())
        rest = {key: value for key, value in state_dict.items() if key not in parts and key not in shapes}
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)


def split_scales(weight: QuantizedWeight) -> tuple[QuantizedWeight, Tensor | None]:
    """The weight with scales that a layout can hold, and what that took from fp32 ones.

    The rest is int8 [N * G], in units of the last place. It lets a state dict give back the scales that it was given.
    """
    if weight.scales.dtype != torch.float32:
        return weight, None
    scales = w4a16.round_scales(weight.scales)
    rest = weight.scales.view(torch.int32) - scales.view(torch.int32)
    return replace(weight, scales=scales), rest.to(torch.int8).flatten()


def join_scales(weight: QuantizedWeight, rest: Tensor | None) -> QuantizedWeight:
    """The inverse of `split_scales`."""
    if rest is None:
        return weight
    bits = weight.scales.view(torch.int32) + rest.to(weight.scales.device).view_as(weight.scales)
    return replace(weight, scales=bits.view(torch.float32))
