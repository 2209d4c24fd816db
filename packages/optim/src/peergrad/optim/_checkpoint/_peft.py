"""Recognises the models of PEFT and transformers by their attributes, and imports neither."""

from collections.abc import Mapping

import torch

# transformers marks each parameter that `from_pretrained` has found in the files with this.
_LOADED = "_is_hf_initialized"
# PEFT keeps a module that it trains whole, which is mostly a new head, frozen under this name.
_REPLACED = "original_module"


def adapter_names(model: torch.nn.Module | None) -> set[str]:
    """There are none unless PEFT has been applied to the model, or to a part of it."""
    configs = (getattr(module, "peft_config", None) for module in _modules(model))
    return {name for each in configs if isinstance(each, dict) for name in each}


def not_pretrained(model: torch.nn.Module | None, weights: Mapping[str, torch.Tensor]) -> set[str]:
    """Returns the weights that are known to be initialised anew, and so at random, in each process.

    They are the adapters, the heads that those replace, and what a pretrained model's files lack.
    """
    new: set[int] = set()
    for module in _modules(model):
        if hasattr(type(module), "base_model_prefix"):
            parameters = list(module.parameters())
            unloaded = [id(each) for each in parameters if not getattr(each, _LOADED, False)]
            new.update(unloaded if len(unloaded) < len(parameters) else ())
    parts = {_REPLACED, *adapter_names(model)}
    return {n for n, each in weights.items() if id(each) in new or parts & set(n.split("."))}


def _modules(model: torch.nn.Module | None) -> list[torch.nn.Module]:
    return [] if model is None else list(model.modules())
