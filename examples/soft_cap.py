"""Logit soft-capping, as in Gemma 2 (Gemma Team, 2024): logits level off at a cap.

python -m gptlab.compare model.gpt=builtin,examples.soft_cap.SoftCap
"""

from gptlab.models import GPT


class SoftCap(GPT):
    def __init__(self, config, vocab_size, block_size, cap=15.0):
        super().__init__(config, vocab_size, block_size)
        self.cap = cap

    def forward(self, tokens, **shortcuts):
        return self.cap * (super().forward(tokens, **shortcuts) / self.cap).tanh()
