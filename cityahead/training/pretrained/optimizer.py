"""Muon for hidden matrices and AdamW for other parameters, in a form that a CUDA graph can capture.

The other Muon implementations, PyTorch's included, read the learning rate on the host and launch kernels for
each matrix separately. For a network of this size that takes longer than the forward and backward passes.
"""

from collections import defaultdict

import torch
from torch import Tensor, nn

MOMENTUM = 0.95
UPDATE_RMS = 0.2
"""Muon's updates are scaled to AdamW's usual size, so that both take one learning rate."""
MIN_MATRIX_SIZE = 64
MAX_GRADIENT_NORM = 1.0


class CapturableOptimizer:
    """Updates `network` at the rate in the tensor `learning_rate`, which the caller sets in place."""

    def __init__(self, network: nn.Module, weight_decay: float) -> None:
        self._parameters, self._weight_decay = list(network.parameters()), weight_decay
        device = self._parameters[0].device
        self.learning_rate = torch.zeros((), device=device)
        self._matrices: dict[torch.Size, list[Tensor]] = defaultdict(list)
        others: list[Tensor] = []
        for name, parameter in network.named_parameters():
            is_hidden_matrix = (
                name.endswith("weight") and parameter.dim() == 2 and min(parameter.shape) >= MIN_MATRIX_SIZE
            )
            (self._matrices[parameter.shape] if is_hidden_matrix else others).append(parameter)
        self._momenta = [
            torch.zeros(len(group), *shape, device=device) for shape, group in self._matrices.items()
        ]
        self._adam = torch.optim.AdamW(
            others,
            self.learning_rate,
            (0.9, 0.98),
            weight_decay=0,
            fused=True,
            capturable=device.type == "cuda",
        )

    def apply_gradients(self) -> None:
        """Clip the parameters' gradients and apply one update."""
        nn.utils.clip_grad_norm_(self._parameters, MAX_GRADIENT_NORM)
        for parameter in self._parameters:
            if parameter.grad is not None:
                parameter.grad.nan_to_num_(0, 0, 0)  # A captured graph cannot branch to skip an update.
        self._adam.step()
        for (shape, group), momentum in zip(self._matrices.items(), self._momenta, strict=True):
            gradients = torch.stack([matrix.grad for matrix in group if matrix.grad is not None])
            momentum.lerp_(gradients, 1 - MOMENTUM)
            updates = _orthogonalize(gradients.lerp(momentum, MOMENTUM)) * (UPDATE_RMS * max(shape) ** 0.5)
            for matrix, update in zip(group, updates, strict=True):
                weights = matrix.detach()
                weights.addcmul_(update.add(weights, alpha=self._weight_decay), self.learning_rate, value=-1)


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Move the singular values of `matrices` [count, rows, columns] towards 1 by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize(matrices.mT).mT
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(5):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=3.4445)
    return matrices
