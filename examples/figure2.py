"""The paper's Figure 2: eight held-out shirts, their visible halves, and completions."""

import argparse

import matplotlib.pyplot as plt
import torch

import torchsde_degenerate as td
from examples import drawing, fashion

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=fashion.MODEL)
    parser.add_argument("--data", default=fashion.DEBIAN_FOLDER)
    args = parser.parse_args()

    truth = fashion.shirts("test", args.data)[:8]
    pipe = td.DegenerateBridgePipeline.from_pretrained(args.model)
    samples = pipe(truth, 3, generator=torch.Generator().manual_seed(0), output_type="pt").images
    rows = [truth, truth.masked_fill(fashion.MASK, 0.5), *samples.unflatten(0, (8, 3)).unbind(1)]
    _, axes = plt.subplots(len(rows), figsize=(7.6, 4.6), layout="constrained")
    for ax, images, label in zip(axes, rows, ["Truth", "Condition", "Sample 1", "Sample 2", "Sample 3"]):
        ax.imshow(torch.cat([*images[:, 0]], 1), cmap="gray", vmin=0, vmax=1)
        ax.set(xticks=[], yticks=[], ylabel=label)
    drawing.save("figure2.png")
