"""Holds the mathematics of choosing a batch size and a learning rate.

The mean g of b samples' gradients has E‖g‖² = μ + S / b, where μ is the square norm of the true
gradient and S the variance of one sample's. Their ratio, the noise scale, says how much a larger
batch is worth.

Only exactly rounded operations are used, so equal calls give equal bits on every machine.
"""

from peergrad.utils.goodput._context import Context, Rule, Split
from peergrad.utils.goodput._norms import Norms

__all__ = ["Context", "Norms", "Rule", "Split"]
