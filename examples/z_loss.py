"""The z-loss of PaLM (Chowdhery and others, 2022): keep the softmax's normaliser near 1.

python -m gptlab.compare objective=cross_entropy,examples.z_loss.z_loss
"""

import torch.nn.functional as F


def z_loss(logits, targets, weight=1e-4):
    return F.cross_entropy(logits, targets, reduction="none") + weight * logits.logsumexp(-1) ** 2
