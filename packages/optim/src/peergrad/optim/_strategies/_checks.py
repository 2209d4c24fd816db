"""Holds what the built-in strategies share in checking their settings and their state."""

from collections.abc import Callable

import torch

from peergrad.optim.strategy import ModelView


def normalize(frozen: object, **fields: object) -> None:
    """Sets a frozen dataclass's fields to their checked forms, so that equal settings are equal."""
    for name, value in fields.items():
        object.__setattr__(frozen, name, value)


def fits_parameters(
    tensors: object, model: ModelView, has_shape: Callable[[torch.Size, tuple[int, ...]], bool]
) -> bool:
    """Returns whether `tensors` is a dict with a tensor of state for some of the parameters.

    `has_shape` is given the shape of a tensor and that of its parameter.
    """
    return isinstance(tensors, dict) and all(
        type(index) is int
        and index in range(len(model.parameters))
        and isinstance(tensor, torch.Tensor)
        and tensor.dtype == model.parameters[index].dtype
        and has_shape(tensor.shape, model.parameters[index].shape)
        for index, tensor in tensors.items()
    )
