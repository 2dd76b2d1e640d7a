"""The first Mixture of Experts: linear experts compete to tell four vowels apart (Jacobs et al. 1991).

    python examples/vowels.py pb52.csv --picture vowels.png

The data is Peterson and Barney's table of formants (JASA 24, 1952), with the columns Speaker, Vowel, F1 and F2.
Praat ships it: "Create formant table (Peterson & Barney 1952)", saved as a comma-separated file.
"""

import argparse
import csv
import itertools
from pathlib import Path

import torch
from matplotlib.figure import Figure

import sparsegate as sg

VOWELS = {"iy": "heed", "ih": "hid", "aa": "hod", "ah": "hud"}
TRAINING_SPEAKERS = 50
SHADES = ["#d6eaf8", "#fdebd0", "#e8daef", "#d5f5e3"]


def read(path):
    """Formants in kHz [N, 2], vowels [N], and which cases are for training [N]."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        table = csv.DictReader(file)
        if missing := {"Speaker", "Vowel", "F1", "F2"} - set(table.fieldnames or ()):
            raise SystemExit(f"{path} has no column {', '.join(sorted(missing))}; pass Peterson and Barney's table.")
        rows = [row for row in table if row["Vowel"] in VOWELS]
    training = torch.tensor([int(row["Speaker"]) <= TRAINING_SPEAKERS for row in rows], dtype=torch.bool)
    if training.all() or not training.any():
        raise SystemExit(f"{path} needs the vowels {', '.join(VOWELS)} from speakers up to 50, and from later ones.")
    formants = torch.tensor([[float(row["F1"]), float(row["F2"])] for row in rows]) / 1000
    return formants, torch.tensor([list(VOWELS).index(row["Vowel"]) for row in rows]), training


class Classifier(torch.nn.Module):
    def __init__(self, formants, num_experts):
        super().__init__()
        self.mean, self.std = formants.mean(0), formants.std(0)
        self.moe = sg.MoE.preset(
            "jacobs", d_model=4, d_expert=4, num_experts=num_experts, activation="linear", init_std=0.1
        )
        # The experts start near a uniform guess, each in a random wedge around the mean. Under an even gate, the
        # first expert to get ahead often takes every case.
        with torch.no_grad():
            self.moe.router.weight.zero_()[:, :2].normal_()

    def forward(self, formants):
        """The gate's logits [N, E] and each expert's distribution over the vowels [N, E, 4]."""
        # The layer maps 4 numbers to 4. Ones fill the input up, and act as biases.
        x = torch.nn.functional.pad((formants - self.mean) / self.std, (0, 2), value=1.0)
        return self.moe.route(x).logits, self.moe.expert_outputs(x).softmax(-1)

    @torch.no_grad()
    def predict(self, formants):
        """The vowel, by the blend of the experts, and the expert that the gate trusts most."""
        gate, outputs = self(formants)
        return (gate.softmax(-1)[..., None] * outputs).sum(1).argmax(-1), gate.argmax(-1)


def draw(model, formants, vowels, path):
    grid = torch.cartesian_prod(*(torch.linspace(each.min() - 0.05, each.max() + 0.05, 300) for each in formants.T))
    f1, f2, predicted, experts = (each.reshape(300, 300).numpy() for each in (*grid.T, *model.predict(grid)))
    figure = Figure(figsize=(7, 5), layout="constrained")
    axes = figure.subplots()
    for expert, shade in zip(sorted(set(experts.flat)), itertools.cycle(SHADES)):
        axes.contourf(f1, f2, experts == expert, levels=[0.5, 1.5], colors=[shade])
        axes.fill([], [], shade, label=f"expert {expert}")
    for index, word in enumerate(VOWELS.values()):
        axes.contour(f1, f2, predicted == index, levels=[0.5], colors="black", linewidths=0.8)
        axes.scatter(*formants[vowels == index].T.numpy(), s=12, marker="os^v"[index], label=word)
    axes.set(xlabel="F1 (kHz)", ylabel="F2 (kHz)", title="Shades: the gate's choice. Lines: the mixture's decisions.")
    axes.legend(loc="upper right")
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="Peterson and Barney's table, as CSV")
    parser.add_argument("--picture", type=Path, default=Path("vowels.png"))
    parser.add_argument("--experts", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    formants, vowels, training = read(args.data)
    model = Classifier(formants[training], args.experts)
    targets = torch.eye(len(VOWELS))[vowels[training]]
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)  # as in the paper: full batches, no momentum
    for _ in range(args.epochs):
        optimizer.zero_grad()
        sg.functional.competitive_loss(*model(formants[training]), targets).backward()
        optimizer.step()

    predicted, experts = model.predict(formants)
    right = (predicted == vowels).float()
    print(f"training accuracy: {right[training].mean():.1%}")
    print(f"held-out accuracy: {right[~training].mean():.1%}")
    for index, word in enumerate(VOWELS.values()):
        print(f"cases of {word!r} per expert: {experts[vowels == index].bincount(minlength=args.experts).tolist()}")
    draw(model, formants, vowels, args.picture)


if __name__ == "__main__":
    main()
