"""CRPS and spread of completed shirts or sneakers, beside the linear-Gaussian completion."""

import argparse

import torchsde_degenerate as td
from examples import fashion
from problems.completion import bridge, linear_gaussian

TASKS = {"shirts": (fashion.shirts, fashion.MASK), "sneakers": (fashion.sneakers, fashion.BOTTOM_MASK)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="by default the pretrained one, or for sneakers a new one")
    parser.add_argument("--task", choices=TASKS, default="shirts")
    parser.add_argument("--data", default=fashion.DEBIAN_FOLDER)
    parser.add_argument("--split", choices=["test", "validation"], default="test")
    parser.add_argument("--steps", type=int, nargs="+", default=[4, 10, 20, 50])
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    load, mask = TASKS[args.task]
    train, truth = load("train", args.data), load(args.split, args.data)[:256]
    if args.models or args.task == "shirts":
        pipes = {
            name: td.DegenerateBridgePipeline.from_pretrained(name) for name in args.models or [fashion.MODEL]
        }
    else:
        pipes = {"default settings": td.train_inpainting(train.to(args.device), mask, seed=0)}
    baseline, spread = linear_gaussian(train, truth, mask)
    print("| Model | Steps | CRPS | Share of linear-Gaussian | Spread over error |\n|---|---|---|---|---|")
    print(f"| linear-Gaussian | | {baseline:.4f} | 1 | {spread:.2f} |")
    for name, pipe in pipes.items():
        for steps in args.steps:
            crps, spread = bridge(pipe.to(args.device), truth, steps, mask)
            print(f"| {name} | {steps} | {crps:.4f} | {crps / baseline:.3f} | {spread:.2f} |", flush=True)
