"""The hatch metadata hook that lets the packages find each other without an index.

A package lists its dependencies under this hook's table. A sibling among them becomes a direct
reference to its folder, so that pip can install from a checkout or a git URL. With
`PEERGRAD_SIBLINGS=ranges` it stays a version range, as a wheel that leaves the checkout needs.
"""

import os
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.requirements import Requirement

PACKAGES = Path(__file__).resolve().parent.parent / "packages"


class SiblingsHook(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        dependencies: list[str] = self.config["dependencies"]
        if os.environ.get("PEERGRAD_SIBLINGS") != "ranges":
            dependencies = [point_at_folder(dependency) for dependency in dependencies]
        metadata["dependencies"] = dependencies


def point_at_folder(dependency: str) -> str:
    name = Requirement(dependency).name
    if not name.startswith("peergrad-"):
        return dependency
    return f"{name} @ {(PACKAGES / name.removeprefix('peergrad-')).as_uri()}"
