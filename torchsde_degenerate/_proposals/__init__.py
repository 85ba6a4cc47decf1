"""Where paths are sent: the control and its defences. A wrong proposal costs time and nothing else."""
