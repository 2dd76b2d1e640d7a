"""The 2017 language model: a sparsely gated MoE between two LSTMs (Shazeer et al., arXiv:1701.06538, appendix C).

    python examples/lstm.py book.txt

It models the bytes of a file, at a small size, and holds out the last twentieth.
"""

import argparse
import math
from pathlib import Path

import torch
from torch import nn

import sparsegate as sg

CONTEXT, BATCH, WARMUP = 64, 16, 50


class Model(nn.Module):
    def __init__(self, width, num_experts):
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.lower = nn.LSTM(width, width, batch_first=True)
        self.moe = sg.MoE.preset("shazeer", d_model=width, d_expert=2 * width, num_experts=num_experts)
        self.upper = nn.LSTM(width, width, batch_first=True)
        self.head = nn.Linear(width, 256)
        self.dropout = nn.Dropout(0.1)

    def forward(self, windows):
        """The loss of predicting each byte of [B, L] windows from those before it."""
        x = self.dropout(self.embedding(windows[:, :-1].long()))
        x = x + self.dropout(self.lower(x)[0])
        x = x + self.dropout(self.moe(x).sigmoid())
        x = x + self.dropout(self.upper(x)[0])
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), windows[:, 1:].flatten().long())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a text file")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--experts", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    text = bytearray(args.data.read_bytes())
    if len(text) < (least := 20 * (CONTEXT + 1)):
        raise SystemExit(f"{args.data} has {len(text)} bytes; pass a text of at least {least}.")
    data, cut = torch.frombuffer(text, dtype=torch.uint8), len(text) - len(text) // 20
    training, held_out = data[:cut].unfold(0, CONTEXT + 1, 1), data[cut:].unfold(0, CONTEXT + 1, CONTEXT)

    torch.manual_seed(args.seed)
    model = Model(args.width, args.experts)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min((n + 1) / WARMUP, (WARMUP / (n + 1)) ** 0.5))
    balancer = sg.Balancer(model, optimizer)
    for step in range(1, args.steps + 1):
        loss = model(training[torch.randint(len(training), (BATCH,))])
        optimizer.zero_grad()
        balancer.attach(loss).backward()
        optimizer.step()
        schedule.step()
        if step % 50 == 0 or step == args.steps:
            (layer,) = balancer.metrics()
            print(f"step {step}: loss {loss.item():.3f}, max/mean load {1 + layer['max_vio']:.2f}")

    model.eval()
    with torch.no_grad():
        loss = sum(model(windows).item() * len(windows) for windows in held_out.split(BATCH)) / len(held_out)
    print(f"held-out bits per byte: {loss / math.log(2):.3f}")


if __name__ == "__main__":
    main()
