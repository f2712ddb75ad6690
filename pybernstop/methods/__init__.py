"""The methods of `reconstruct`, and how their settings are chosen."""
