"""The demo and the benchmarks train this small transformer on rows of bytes."""

import hashlib

import torch
from torch import nn
from torch.nn import functional

VOCABULARY = 256
CONTEXT = 64
WIDTH = 128
HEADS = 4
LAYERS = 2
HELD_OUT_FRACTION = 0.1
# For each number of stages, these are the places in the body at which they begin and end.
_STAGE_BOUNDS = {2: (0, 1, 4), 3: (0, 1, 2, 4), 4: (0, 0, 1, 2, 4)}


class TransformerBlock(nn.Module):
    """Applies causal self-attention and a feed-forward layer, each with a residual connection."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_in = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.attention_out = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        heads = self.attention_in(hidden).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        query, key, value = heads
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.attention_out(attended.transpose(1, 2).flatten(2))
        return torch.add(hidden, self.feed_forward(hidden))


class ByteTransformer(nn.Module):
    """Predicts each byte of a text from those before it."""

    def __init__(self, embedding_std: float = 0.1) -> None:
        super().__init__()
        self.bytes = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.body = nn.Sequential(
            *(TransformerBlock() for _ in range(LAYERS)),
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, VOCABULARY),
        )
        for embedding in self.bytes, self.positions:
            nn.init.normal_(embedding.weight, std=embedding_std)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.body(self.bytes(text) + self.positions.weight[: text.shape[1]])
        return logits

    def loss(self, rows: torch.Tensor) -> torch.Tensor:
        """Returns the nats per byte, for rows of `CONTEXT + 1` bytes."""
        return functional.cross_entropy(self(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())

    @torch.no_grad()
    def generate(self, prompt: bytes, length: int, temperature: float = 0.9) -> bytes:
        text = list(prompt)
        for _ in range(length):
            logits = self(torch.tensor([text[-CONTEXT:]]))[0, -1]
            text.append(int(torch.multinomial((logits / temperature).softmax(0), 1)))
        return bytes(text[len(prompt) :])

    def digest(self) -> str:
        weights = nn.utils.parameters_to_vector(self.parameters()).detach()
        return hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:16]


class ByteStage(nn.Module):
    """Holds one of 2 to 4 stages of a `ByteTransformer`, under the names that that has."""

    def __init__(self, index: int, stages: int) -> None:
        super().__init__()
        whole, bounds = ByteTransformer(), _STAGE_BOUNDS[stages]
        self.is_first = index == 0
        if self.is_first:
            self.bytes, self.positions = whole.bytes, whole.positions
        self.body = whole.body[bounds[index] : bounds[index + 1]]

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        if self.is_first:
            hidden = self.bytes(hidden) + self.positions.weight[: hidden.shape[1]]
        outputs: torch.Tensor = self.body(hidden)
        return outputs


def split_into_rows(text: bytearray, held_out_rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns every row of the training text, and evenly spaced rows of the held-out text."""
    return split_tokens(torch.frombuffer(text, dtype=torch.uint8), held_out_rows)


def split_tokens(data: torch.Tensor, held_out_rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    split = int(len(data) * (1 - HELD_OUT_FRACTION))
    training, held_out = (part.unfold(0, CONTEXT + 1, 1) for part in (data[:split], data[split:]))
    spaced = torch.linspace(0, len(held_out) - 1, held_out_rows, dtype=torch.float64).long()
    return training, held_out[spaced].long()
