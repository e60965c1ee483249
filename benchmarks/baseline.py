"""The baseline: a GPT as a tutorial would train it, in one file of plain, eager PyTorch.

python benchmarks/baseline.py PRESET [--seed N] [--norm NAME] [--activation NAME] [--steps N]
    [--lr RATE]
"""

import argparse
import math
import os
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

# layers, heads, width, context, batch, steps, dropout, and whether to train as nanoGPT does
PRESETS = {
    "small_gpt": (3, 4, 32, 8, 32, 1500, 0.0, False),
    "nanogpt_cpu": (4, 4, 128, 64, 12, 2000, 0.0, True),
    "nanogpt_gpu": (6, 6, 384, 256, 64, 5000, 0.2, True),
    "makemore": (4, 4, 64, 16, 32, 8000, 0.0, False),
}
NORMS = {"layernorm": nn.LayerNorm, "rmsnorm": nn.RMSNorm}
ACTIVATIONS = {"gelu": F.gelu, "relu2": lambda x: F.relu(x).square()}


class Layer(nn.Module):
    def __init__(self, width, heads, norm, activation, dropout, bias):
        super().__init__()
        self.heads, self.activation, self.dropout = heads, activation, dropout
        self.norm1, self.norm2 = norm(width), norm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width, bias), nn.Linear(width, width, bias)
        self.up, self.down = nn.Linear(width, 4 * width, bias), nn.Linear(4 * width, width, bias)

    def forward(self, x):
        p = self.dropout if self.training else 0.0
        qkv = self.qkv(self.norm1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(*qkv, dropout_p=p, is_causal=True)
        x = x + F.dropout(self.mix(heads.transpose(1, 2).flatten(2)), p)
        return x + F.dropout(self.down(self.activation(self.up(self.norm2(x)))), p)


class Model(nn.Module):
    def __init__(self, preset, vocab, norm="layernorm", activation="gelu"):
        super().__init__()
        layers, heads, width, self.context, *_, dropout, nano = PRESETS[preset]
        shape = width, heads, NORMS[norm], ACTIVATIONS[activation], dropout, not nano
        self.tokens, self.positions = nn.Embedding(vocab, width), nn.Embedding(self.context, width)
        self.layers = nn.Sequential(*(Layer(*shape) for _ in range(layers)), NORMS[norm](width))
        self.out = nn.Linear(width, vocab, bias=False)
        if nano:
            self.out.weight = self.tokens.weight
            for weight in self.parameters():
                if weight.ndim == 2:
                    nn.init.normal_(weight, std=0.02)

    def forward(self, x):
        return self.out(self.layers(self.tokens(x) + self.positions.weight[: x.size(1)]))

    @torch.no_grad()
    def generate(self, x, count):
        """With no cache: every token reads its whole window again."""
        for _ in range(count):
            probabilities = self(x[:, -self.context :])[:, -1].softmax(-1)
            x = torch.cat([x, probabilities.multinomial(1)], dim=1)
        return x


def load_data(preset, context):
    """The vocabulary's size, and training and validation rows of context + 1 tokens."""
    directory = Path(os.environ.get("GPTLAB_DATA_DIR", "data"))
    if preset == "makemore":
        names = (directory / "names.txt").read_text().split()
        rows = [[0, *(ord(c) - 96 for c in name), 0] + [-1] * (15 - len(name)) for name in names]
        rows = torch.tensor(rows)[torch.randperm(len(rows))]
        return 27, rows[1000:], rows[:1000]
    text = (directory / "tinyshakespeare.txt").read_text()
    number = {char: index for index, char in enumerate(sorted(set(text)))}
    tokens, cut = torch.tensor([number[char] for char in text]), int(0.9 * len(text))
    train, validation = tokens[:cut], tokens[cut:]
    return len(number), train.unfold(0, context + 1, 1), validation.unfold(0, context + 1, context)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("preset", choices=PRESETS)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--norm", choices=NORMS, default="layernorm")
    parser.add_argument("--activation", choices=ACTIVATIONS, default="gelu")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--lr", type=float, help="warm up to this rate, hold it, and decay")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    *_, context, batch, steps, _, nano = PRESETS[options.preset]
    steps = options.steps or steps
    torch.manual_seed(options.seed)
    vocab, train, validation = load_data(options.preset, context)
    model = Model(options.preset, vocab, options.norm, options.activation).to(options.device)
    forward = torch.compile(model) if options.compile else model
    optimizer = torch.optim.AdamW(
        model.parameters(), 5e-4 if options.preset == "makemore" else 1e-3
    )

    def compute_loss(rows, reduction="mean"):
        rows = rows.to(options.device)
        with torch.autocast("cuda", torch.bfloat16, enabled=options.device == "cuda" and nano):
            logits = forward(rows[:, :-1].clamp(min=0)).flatten(0, 1)
            return F.cross_entropy(
                logits, rows[:, 1:].flatten(), ignore_index=-1, reduction=reduction
            )

    for step in range(steps):
        started = time.perf_counter()
        loss = compute_loss(train[torch.randint(len(train), (batch,))])
        optimizer.zero_grad()
        loss.backward()
        if nano:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            cosine = 5.5e-4 + 4.5e-4 * math.cos(math.pi * step / steps)
            optimizer.param_groups[0]["lr"] = min(cosine, 1e-5 * (step + 1))
        if options.lr:
            factor = min((step + 1) / 20, 1, (steps - step) / (0.8 * (steps - 20)))
            optimizer.param_groups[0]["lr"] = options.lr * factor
        optimizer.step()
        if step % 10 == 0:
            milliseconds = 1e3 * (time.perf_counter() - started)
            print(f"iter {step}: loss {loss.item():.4f}, time {milliseconds:.2f}ms")

    model.eval()
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        loss_sum = sum(
            compute_loss(rows, "sum").item() for rows in validation.split(4096 // context)
        )
    print(f"val loss {loss_sum / (validation[:, 1:] >= 0).sum().item():.4f}")


if __name__ == "__main__":
    main()
