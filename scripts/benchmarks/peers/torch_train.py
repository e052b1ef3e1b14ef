"""The PyTorch peer for training: GPT-2 blocks, fused attention, fused AdamW, clipping.

Prints one JSON line: tokens per second after the warm-up steps.
"""

import argparse
import json
import time

import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norms = nn.ModuleList(nn.LayerNorm(width, bias=False) for _ in range(2))
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.norms[0](x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*qkv.unbind(), is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norms[1](x))))


class Model(nn.Module):
    def __init__(self, shape: argparse.Namespace) -> None:
        super().__init__()
        width = shape.model_dim
        self.tokens = nn.Parameter(0.02 * torch.randn(shape.vocab_size, width))
        self.positions = nn.Parameter(0.02 * torch.randn(shape.seq_len, width))
        self.blocks = nn.Sequential(
            *(Block(width, shape.num_heads) for _ in range(shape.num_layers)),
            nn.LayerNorm(width, bias=False),
        )

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        hidden = self.blocks(functional.embedding(inputs, self.tokens) + self.positions)
        logits = functional.linear(hidden, self.tokens)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def main() -> None:
    parser = argparse.ArgumentParser()
    for size in ("num_layers", "num_heads", "model_dim", "seq_len", "batch_size", "vocab_size"):
        parser.add_argument(f"--{size}", type=int, required=True)
    parser.add_argument("--warmup", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], required=True)
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()

    model = Model(args)
    loss_of = torch.compile(model) if args.compile else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1, fused=True)

    def train(steps: int) -> float:
        """Tokens per second. A hopeless setting, such as emulated bfloat16, is cut short."""
        start, done = time.perf_counter(), 0
        while done < steps and time.perf_counter() - start < 15:
            tokens = torch.randint(args.vocab_size, (args.batch_size, args.seq_len + 1))
            with torch.autocast("cpu", torch.bfloat16, enabled=args.dtype == "bfloat16"):
                loss = loss_of(tokens[:, :-1], tokens[:, 1:])
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            done += 1
        return done * args.batch_size * args.seq_len / (time.perf_counter() - start)

    train(1)
    train(args.warmup - 1)
    print(json.dumps({"tokens_per_second": train(args.steps)}))


if __name__ == "__main__":
    main()
