"""The PyTorch peer for training: GPT-2 blocks, fused attention, fused AdamW, clipping.

Given text files, it follows nanoGPT's CPU recipe, with one evaluation at the end.
"""

import argparse
import math
import pathlib
import time

import torch
from common import options, report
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
        for name, weight in self.blocks.named_parameters():
            if weight.ndim > 1:
                is_output = "out" in name or "down" in name
                nn.init.normal_(weight, std=0.02 / (2 * shape.num_layers) ** (is_output / 2))

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        hidden = self.blocks(functional.embedding(inputs, self.tokens) + self.positions)
        logits = functional.linear(hidden, self.tokens)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Llama(nn.Module):
    def __init__(self, shape: argparse.Namespace) -> None:
        import transformers

        super().__init__()
        config = transformers.LlamaConfig(
            vocab_size=shape.vocab_size,
            hidden_size=shape.model_dim,
            intermediate_size=shape.mlp_dim,
            num_hidden_layers=shape.num_layers,
            num_attention_heads=shape.num_heads,
            num_key_value_heads=shape.num_kv_heads,
            tie_word_embeddings=True,
        )
        self.model = transformers.LlamaForCausalLM(config)

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = self.model(inputs, use_cache=False).logits
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def read_characters(*paths: str) -> list[torch.Tensor]:
    texts = [pathlib.Path(path).read_text() for path in paths]
    ids = {character: index for index, character in enumerate(sorted(set("".join(texts))))}
    return [torch.tensor([ids[character] for character in text]) for text in texts]


def main() -> None:
    parser = options()
    parser.add_argument("--mode", choices=["eager", "compiled"], required=True)
    for name, kind in {
        "num_kv_heads": int,
        "mlp_dim": int,
        "train_file": str,
        "eval_file": str,
    }.items():
        parser.add_argument(f"--{name}", type=kind)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_default_device(device)
    model = Llama(args) if args.num_kv_heads else Model(args)
    loss_of = torch.compile(model) if args.mode == "compiled" else model
    matrices, others = ([w for w in model.parameters() if (w.ndim > 1) == big] for big in (1, 0))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.99), fused=True)

    def rate(step: int) -> float:
        done = max(0, step - args.warmup) / args.steps
        return min(1, (step + 1) / (args.warmup + 1)) * (0.55 + 0.45 * math.cos(math.pi * done))

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    text, held_out = torch.randint(args.vocab_size, (10**6,)), None
    if args.train_file:
        text, held_out = read_characters(args.train_file, args.eval_file)
    windows = text.unfold(0, args.seq_len + 1, 1)

    def train(steps: int) -> float:
        """Tokens per second. A hopeless setting, such as emulated bfloat16, is cut short."""
        start, done = time.perf_counter(), 0
        while done < steps and (args.train_file or time.perf_counter() - start < 15):
            tokens = windows[torch.randint(len(windows), (args.batch_size,))]
            with torch.autocast(device, torch.bfloat16, enabled=args.dtype == "bfloat16"):
                loss = loss_of(tokens[:, :-1], tokens[:, 1:])
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            done += 1
        windows[0, 0].item()  # Waits for a GPU.
        return done * args.batch_size * args.seq_len / (time.perf_counter() - start)

    train(1)
    train(args.warmup - 1)
    speed = train(args.steps)
    if held_out is not None:
        rows = held_out.unfold(0, args.seq_len + 1, args.seq_len)
        with torch.inference_mode():
            total = sum(model(part[:, :-1], part[:, 1:]) * len(part) for part in rows.split(32))
        print(f"loss {total / len(rows):.4f}")
    report(speed)


if __name__ == "__main__":
    main()
