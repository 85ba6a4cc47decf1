"""From torch code to a graph of scalar operations, and from that to vectorised loops over lanes and steps."""
