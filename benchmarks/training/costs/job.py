"""Says what one process trains, and builds that."""

import math
from dataclasses import dataclass

import torch

from peergrad.optim import DiLoCo, Strategy, Synchronous

LAYERS = 24
BATCH_SIZE = 4
LORA_RANK = 16
STRATEGIES: dict[str, Strategy] = {
    "Synchronous": Synchronous(target_batch_size=2 * BATCH_SIZE),
    "Synchronous, int4": Synchronous(target_batch_size=2 * BATCH_SIZE, codec="int4"),
    "DiLoCo, int4": DiLoCo(inner_steps=2, codec="int4"),
}


@dataclass(frozen=True, kw_only=True)
class Job:
    """With no strategy, it is a plain PyTorch loop."""

    parameters: int
    strategy: str | None = None
    overlap: bool = False
    is_lora: bool = False
    on_device: bool = False
    seed: int = 0
    """It is that of the weights. Each process draws batches of its own."""
    address: str = ""

    @property
    def width(self) -> int:
        return round(math.sqrt(self.parameters / LAYERS))

    @property
    def model_bytes(self) -> int:
        """A "model" is the bytes of the trained parameters in fp32."""
        return 4 * LAYERS * self.width * (2 * LORA_RANK if self.is_lora else self.width)


class Layer(torch.nn.Module):
    """It is a residual matrix, which with LoRA is frozen and has an adapter."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.matrix = torch.nn.Linear(job.width, job.width, bias=False)
        self.adapter: torch.nn.Module | None = None
        if job.is_lora:
            self.matrix.requires_grad_(False)
            shapes = (job.width, LORA_RANK), (LORA_RANK, job.width)
            self.adapter = torch.nn.Sequential(*(torch.nn.Linear(*s, bias=False) for s in shapes))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        change = self.matrix(inputs) + (0 if self.adapter is None else self.adapter(inputs))
        return inputs + torch.tanh(change) / LAYERS


class Learner:
    """It has the model and its AdamW. Its batches are tiny, so that they hide no cost."""

    def __init__(self, job: Job, device: torch.device) -> None:
        torch.manual_seed(job.seed)
        self.model = torch.nn.Sequential(*(Layer(job).to(device) for _ in range(LAYERS)))
        self.inner = torch.optim.AdamW(p for p in self.model.parameters() if p.requires_grad)
        self._shape, self._device = (BATCH_SIZE, job.width), device
        torch.seed()

    def backward(self) -> None:
        self.model.zero_grad()
        self.model(torch.randn(self._shape, device=self._device)).square().mean().backward()
