"""Guides: the analytic part of a proposal, from a linear Gaussian model that stands in for the SDE."""
