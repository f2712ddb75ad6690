"""Deciding when to stop: priors, rules, their design and their exact performance."""
