"""The first step of every function that takes data: match its axes and check its values."""
