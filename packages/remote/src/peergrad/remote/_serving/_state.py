"""Gives and takes the state of a server that trains, and keeps it in a folder."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import nn

from peergrad.averaging import copy_to_host
from peergrad.optim import load_state_file, save_state_file, tensors_in
from peergrad.remote._execution._trainer import Trainer
from peergrad.remote._trees import with_tensors
from peergrad.utils import MismatchError, UsageError, file_kind

FORMAT = 1
STATE_FILE, LOCK_FILE = "server.safetensors", ".server.lock"


class ServerState:
    """Only the executor's thread may call it, so it never sees half of a step."""

    def __init__(self, modules: Mapping[str, nn.Module], trainer: Trainer) -> None:
        self._modules, self._trainer = modules, trainer

    def view(self) -> dict[str, Any]:
        """Its tensors are the live ones."""
        return {
            "peergrad_server": FORMAT,
            "steps": self._trainer.steps,
            "modules": {name: each.state_dict() for name, each in self._modules.items()},
            "optimizer_kind": type(self._trainer.optimizer).__name__,
            "optimizer_names": self._names_in_optimizer(),
            "optimizer": self._trainer.optimizer.state_dict(),
            "counted": list(self._trainer.counted),
        }

    @property
    def revision(self) -> int:
        return self._trainer.revision

    def resume(self, state: object) -> None:
        """Keeps the learning rates that it was given, since no scheduler sets them."""
        rates = [group.get("lr") for group in self._trainer.optimizer.param_groups]
        self.load(state)
        for group, rate in zip(self._trainer.optimizer.param_groups, rates, strict=True):
            group |= {} if rate is None else {"lr": rate}

    def snapshot(self) -> dict[str, Any]:
        state: dict[str, Any] = with_tensors(view := self.view(), copy_to_host(tensors_in(view)))
        return state

    def load(self, state: object) -> None:
        """It raises before it changes anything, if the state is not of these modules."""
        ours = self.view()
        if not isinstance(state, dict) or "peergrad_server" not in state:
            raise UsageError("that is not the state of a ModuleServer")
        if state["peergrad_server"] != FORMAT:
            raise UsageError("the state has a later format; upgrade peergrad-remote for it")
        theirs_described, ours_described = _describe(state), _describe(ours)
        for key in {**ours_described, **theirs_described}:
            if (saved := theirs_described.get(key)) != (own := ours_described.get(key)):
                raise MismatchError(
                    f"{key} is {saved or 'absent'} in the saved state, and {own or 'absent'} here"
                )
        self._trainer.revision += 1
        # torch would go on to step the very tensors that it is given.
        self._trainer.optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))
        for name, module in self._modules.items():
            metadata = getattr(ours["modules"][name], "_metadata", None)
            weights = type(ours["modules"][name])(state["modules"][name])
            vars(weights)["_metadata"] = metadata  # Without it, torch assumes its oldest layout.
            module.load_state_dict(weights)
        self._trainer.steps, self._trainer.counted = state["steps"], dict.fromkeys(state["counted"])

    def _names_in_optimizer(self) -> list[list[str]]:
        """torch matches the saved moments with the parameters by their order alone."""
        names = {
            weight: f"{name}: {key}"
            for name, module in sorted(self._modules.items())
            for key, weight in module.named_parameters()
        }
        groups = self._trainer.optimizer.param_groups
        return [[names.get(each, "not served") for each in group["params"]] for group in groups]


class StateFolder:
    """Holds one server's `checkpoint_dir` against any other server."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = FileLock(path / LOCK_FILE, timeout=0, thread_local=False)

    def open(self, state: ServerState) -> None:
        """Loads what was saved there, if anything was."""
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
            is_saved = file_kind(self._path / STATE_FILE)
        except Timeout:
            raise UsageError(f"another server uses {self._path}; give each its own") from None
        except OSError as error:
            raise UsageError(f"cannot use {self._path} as a folder: {error.strerror}") from None
        if is_saved:
            try:
                state.resume(load_state_file(self._path / STATE_FILE, like=state.view()))
            except MismatchError as error:
                raise MismatchError(f"cannot resume from {self._path}: {error}") from None

    def save(self, state: dict[str, Any]) -> None:
        save_state_file(state, self._path / STATE_FILE)

    def close(self) -> None:
        self._lock.release()


def load_server_state(checkpoint_dir: str | os.PathLike[str]) -> dict[str, Any]:
    """Returns the `ModuleServer.state_dict()` that was last saved in that folder."""
    path = Path(os.path.expanduser(checkpoint_dir), STATE_FILE)
    if not os.path.lexists(path):
        raise UsageError(f"no server has saved its state in {path.parent}")
    state: dict[str, Any] = load_state_file(path)
    return state


def _describe(state: dict[str, Any]) -> dict[str, str]:
    described = {"the optimizer": state["optimizer_kind"]}
    for name, weights in state["modules"].items():
        described[f"the trained module {name!r}"] = "present"
        for key, each in weights.items():
            shape = f"of shape {list(each.shape)}" if isinstance(each, torch.Tensor) else "present"
            described[f"{key} of {name!r}"] = shape
    for group, names in enumerate(state["optimizer_names"]):
        for index, name in enumerate(names):
            described[f"parameter {index} of the optimizer's group {group}"] = repr(name)
    return described
