"""How well a classifier steers CIFAR-10 images towards dogs, and how alike they become, at equal cost."""

import argparse

import torch
from transformers import ResNetForImageClassification

import torchsde_degenerate as td
from benchmarks.report import header, row
from benchmarks.steering import mean_and_error
from examples import steering

DOGS = slice(151, 269)  # ImageNet's classes.
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
# The factor on log p, and the number of runs that share the particles.
SETTINGS = {"One run": (1.0, 1), "One run, a quarter of the reward": (0.25, 1), "Four runs": (1.0, 4)}


@torch.no_grad()
def log_p(classifier, images):
    large = torch.nn.functional.interpolate(images.float(), 128, mode="bicubic")
    return classifier((large - MEAN) / STD).logits.log_softmax(1)[:, DOGS].logsumexp(1)


def steered(pipe, classifier, strength, runs, seed):
    """All the images of a single run, or one from each of several."""
    count = steering.PARTICLES // runs
    options = steering.options(seed) | {"num_particles": count, "num_runs": runs}
    images = td.steer(pipe, lambda x: strength * log_p(classifier, x), **options).images.float()
    return images if runs == 1 else images[::count]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--bf16", action="store_true", help="faster on hardware that has bfloat16")
    args = parser.parse_args()

    pipe, seeds = steering.load(args.bf16, "fixed_small"), range(args.seeds)
    classifier = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    found = {"Plain": [steering.plain(pipe, seed) for seed in seeds]}
    found |= {
        name: [steered(pipe, classifier, *own, seed) for seed in seeds] for name, own in SETTINGS.items()
    }
    header("Sampling", "Images kept", "Mean log p", "RMS difference between two images")
    for name, batches in found.items():
        scores = torch.stack([log_p(classifier, x).mean() for x in batches])
        gaps = torch.stack([torch.pdist(x.flatten(1)).mean() / x[0].numel() ** 0.5 for x in batches])
        row(name, len(batches[0]), mean_and_error(scores), mean_and_error(gaps))
