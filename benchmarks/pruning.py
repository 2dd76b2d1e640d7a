"""The loss that pruning costs a model, by each criterion and at random, on text that chose no expert."""

import tempfile
from pathlib import Path

import torch

import sparsegate as sg
from benchmarks.backend import GRANITE
from sparsegate.checkpoints import Source
from sparsegate.data import read_windows
from sparsegate.surgery.cutting import plan_cut
from sparsegate.surgery.saliency import CRITERIA, best, mean_loss, measure, sample


def add_options(parser):
    parser.add_argument("texts", type=Path, nargs="+", help="each is pruned for, and judged, by itself")
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--remove", type=float, default=0.25)
    parser.add_argument("--tokens", type=int, default=8192, help="of which a quarter are held out")
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--seeds", type=int, default=3, help="random choices of experts")


def run(options):
    cut, model = plan_cut(Source(options.model), None, options.remove), sg.load(options.model)
    for text in options.texts:
        scoring, held_out = sample(read_windows([text], model.tokenizer, options.context), options.tokens, seed=0)
        print(f"{text.name}: {sum(map(len, scoring))} tokens to score, {sum(map(len, held_out))} held out")
        print(f"  {'not pruned':<14}{mean_loss(model, held_out):.3f}", flush=True)
        usage = measure(model, scoring)
        saliencies = {name: criterion(usage) for name, criterion in CRITERIA.items()}
        for seed in range(options.seeds):
            saliencies[f"random {seed}"] = torch.rand(usage.visits.shape, generator=torch.Generator().manual_seed(seed))
        for name, saliency in saliencies.items():
            with tempfile.TemporaryDirectory() as folder:
                cut.apply(best(saliency, cut.keep, cut.groups)).write(Path(folder), lambda done, total: None)
                print(f"  {name:<14}{mean_loss(sg.load(folder), held_out):.3f}", flush=True)
        print(f"  {int((usage.visits == 0).sum())} of {usage.visits.numel()} experts were never visited", flush=True)
