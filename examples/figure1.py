"""The paper's Figure 1: the ground truth, and its recipe at three windows, with their errors."""

import argparse

from examples import drawing, well

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paths", type=int, default=80_000)
    parser.add_argument("--updates", type=int, default=20_000)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    truth, axes = well.Truth(-1), drawing.panels(4)
    print("| Control | Excess KL | Endpoint RMSE | In the wrong well |\n|---|---|---|---|")
    for ax, window in zip(axes, (None, 0.005, 0.01, 0.1)):
        title = f"ε = {window}" if window else "Ground truth"
        control = (
            well.paper_recipe(window, args.paths, args.updates, args.device)[0] if window else truth.control
        )
        x1, errors = truth.judge(control, device=args.device)
        print("| {} | {:.3f} | {:.2f} | {:.2%} |".format(title, *errors.values()), flush=True)
        drawing.draw_well(ax, well.TS, x1, title)
    axes[0].set(ylabel="$X_1$")
    drawing.save("figure1.png")
