"""How `fit` learns a proposal: setting a problem up, and the routes of training."""
