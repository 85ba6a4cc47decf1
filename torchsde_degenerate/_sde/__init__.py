"""Reading a torchsde SDE: σ by its structure, P, the start, schemes, grids and the chain."""
