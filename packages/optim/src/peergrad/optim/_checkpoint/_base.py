"""Knows which weights a checkpoint may leave out, because the program can build them again.

The *base* is the frozen weights that still hold what they did when a peer of this process first
saw them, before it joined or loaded anything. It goes by their values, so it does not matter what
has changed the others: training, an edit, a donor's state or a checkpoint.
"""

from collections.abc import Iterable, Mapping, MutableMapping
from dataclasses import dataclass

from torch.utils.weak import WeakIdKeyDictionary

from peergrad.optim._checkpoint._digests import digests
from peergrad.optim._checkpoint._peft import adapter_names, not_pretrained
from peergrad.optim._replica._replica import Replica
from peergrad.optim._state._names import list_names
from peergrad.utils import MismatchError


@dataclass
class _Origin:
    """It has the digest that a weight was built with, or None if that is no part of the base."""

    digest: str | None


# For each module, it has the origins of its own parameters. They outlast a peer, or the next one
# on the same model would take what that has trained for the base.
_origins_by_module: MutableMapping[object, dict[str, _Origin]] = WeakIdKeyDictionary()


class FrozenBase:
    """Its `fingerprints` are those of a seal. Under FSDP2, all ranks make the same calls."""

    def __init__(self, replica: Replica, fingerprints: Mapping[str, bytes]) -> None:
        self._replica = replica
        self.is_left_out_by_default = bool(adapter_names(replica.model))
        built, new = self._frozen(fingerprints), not_pretrained(replica.model, replica.weights)
        self._origins = {n: _Origin(None if n in new else built.get(n)) for n in replica.weights}
        names = {id(weight): name for name, weight in replica.weights.items()}
        for module in () if replica.model is None else replica.model.modules():
            earlier = _origins_by_module.setdefault(module, {})
            for key, parameter in module.named_parameters(recurse=False):
                if (name := names.get(id(parameter))) is not None:
                    self._origins[name] = earlier.setdefault(key, self._origins[name])

    def digests(self, fingerprints: Mapping[str, bytes]) -> dict[str, str]:
        """Returns the digest of each weight of the base, among those that have a fingerprint."""
        frozen = self._frozen(fingerprints)
        return {name: each for name, each in frozen.items() if self._was_built_as(name, each)}

    def keep_only(self, names: Iterable[str]) -> None:
        """Call it with the base of a checkpoint that is loaded.

        The program may have put that checkpoint's other weights in the model before we saw it.
        """
        for name in self._origins.keys() - names:
            self._origins[name].digest = None

    def refusal(self, wanted: Mapping[str, str]) -> MismatchError:
        """Says what to do about weights that lack these digests, which a checkpoint calls for."""
        start = f"the checkpoint leaves out the frozen {list_names(wanted)}"
        if all(self._was_built_as(name, each) for name, each in wanted.items()):
            return MismatchError(
                f"{start}, which training, an edit or the run's state has since changed on this "
                "peer; build the model again, and load the checkpoint under a new run_id"
            )
        return MismatchError(
            f"{start}, and was saved with other values than this model's; build the model from "
            "the same base, with the same seed for any random weights, or, to go on with these "
            'values, add them to the checkpoint\'s "weights"'
        )

    def _frozen(self, fingerprints: Mapping[str, bytes]) -> dict[str, str]:
        weights = self._replica.weights.items()
        frozen = {n: each for n, each in weights if n in fingerprints and not each.requires_grad}
        return digests(frozen, fingerprints)

    def _was_built_as(self, name: str, digest: str) -> bool:
        return name in self._origins and self._origins[name].digest == digest
