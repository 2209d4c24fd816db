"""Calls and trains PyTorch modules that live on other peers, alone or as a pipeline."""

from peergrad.remote._calling._module import RemoteModule
from peergrad.remote._errors import NoServerError, StageError, TooFewExpertsError
from peergrad.remote._experts._mixture import RemoteMixtureOfExperts
from peergrad.remote._pipeline._blocking import Pipeline
from peergrad.remote._serving._blocking import ModuleServer
from peergrad.remote._serving._server import AsyncModuleServer
from peergrad.remote._serving._state import load_server_state

__all__ = [
    "AsyncModuleServer",
    "ModuleServer",
    "NoServerError",
    "Pipeline",
    "RemoteMixtureOfExperts",
    "RemoteModule",
    "StageError",
    "TooFewExpertsError",
    "load_server_state",
]
