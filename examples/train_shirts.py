"""Train the inpainting model of the paper's section 5.3."""

import argparse

import torch

import torchsde_degenerate as td
from examples import fashion

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output")
    parser.add_argument("--data", default=fashion.DEBIAN_FOLDER)
    parser.add_argument("--steps", type=int, default=16_500)
    parser.add_argument("--bf16", action="store_true", help="faster on hardware that has bfloat16")
    parser.add_argument("--window", type=float, help="use the paper's target with this ε")
    args = parser.parse_args()

    images = fashion.shirts("train", args.data)
    images = torch.cat([images, images.flip(3)])  # A mirrored shirt is a shirt.
    options = {"window": args.window, "steps": args.steps, "bf16": args.bf16}
    pipe = td.train_inpainting(images, fashion.MASK, components=256, batch_size=32, seed=0, **options)
    pipe.scheduler = td.DegenerateBridgeScheduler(variance_scale=2)  # Chosen on the validation shirts.
    pipe.save_pretrained(args.output)
