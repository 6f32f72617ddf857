"""vLLM's Mooncake connector asks for the accelerator's index, even on the CPU."""

import torch

torch.accelerator.current_device_index = lambda: 0
