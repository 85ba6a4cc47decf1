"""Exit times as data: when each trial first left a region, and by which way."""
