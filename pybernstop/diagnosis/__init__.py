"""What the data show of their detector: its noise and its defects. Also `measure`."""
