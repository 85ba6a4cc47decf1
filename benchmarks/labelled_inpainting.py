"""CRPS and spread of the labelled inpainting recipe on random boxes, beside linear-Gaussian completions."""

import argparse

import torch

import torchsde_degenerate as td
from benchmarks.report import header, rng, row
from examples import fashion
from integrations.labelled_inpainting import random_boxes
from problems.completion import scores

IMAGES, SAMPLES = 128, 4
RIDGE = 1e-3


def linear_gaussian(train, truth, masks):
    """Draws `(B, SAMPLES, n)` from the Gaussian with the moments of `train`, given what is visible."""
    x, generator, results = train.flatten(1).double(), rng(0), []
    mean, cov = x.mean(0), x.T.cov()
    root = torch.linalg.cholesky(cov + 1e-8 * torch.eye(len(cov)))
    for image, seen in zip(truth.flatten(1).double(), ~masks.flatten(1)):
        draws = mean + torch.randn(SAMPLES, len(mean), generator=generator).double() @ root.T
        gram = cov[seen][:, seen] + RIDGE * torch.eye(int(seen.sum()))
        results.append(draws + torch.linalg.solve(gram, (image - draws)[:, seen].T).T @ cov[seen])
    return torch.stack(results).float()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the output of integrations.labelled_inpainting")
    parser.add_argument("--data", default=fashion.DEBIAN_FOLDER)
    args = parser.parse_args()

    train, classes = fashion.labelled("train", args.data)
    truth, labels = (part[:IMAGES] for part in fashion.labelled("test", args.data))
    masks, by_class = random_boxes(IMAGES, rng(0)), torch.empty(IMAGES, SAMPLES, 784)
    for label in labels.unique():
        own = labels == label
        by_class[own] = linear_gaussian(train[classes == label], truth[own], masks[own])
    pipe = td.DegenerateBridgePipeline.from_pretrained(args.model)
    ours = pipe(truth, SAMPLES, None, rng(0), "pt", mask_image=masks, class_labels=labels).images
    header("Model", "CRPS", "Spread over error")
    for name, samples in [
        ("Linear-Gaussian", linear_gaussian(train, truth, masks)),
        ("Linear-Gaussian for each class", by_class),
        ("The recipe", ours.reshape(IMAGES, SAMPLES, -1)),
    ]:
        hidden = masks.flatten(1)
        crps, spread = scores(samples.transpose(0, 1)[:, hidden][None], truth.flatten(1)[hidden][None])
        row(name, f"{crps:.4f}", f"{spread:.2f}")
