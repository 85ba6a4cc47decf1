"""The paper's method: recording paths, the regression targets, and the loss of Algorithm 1.

Its projector P is in `_sde/projection.py`, since the sampler needs it too.
"""
