"""Bytes that two processes can both make."""

import torch
from servers import moved

import kvferry


def noise(nbytes: int, seed: int = 0) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, 256, (nbytes,), dtype=torch.uint8, generator=generator)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)


def moved_here(direction: str) -> int:
    """By this process's engines."""
    return moved(kvferry.prometheus_text(), direction)
