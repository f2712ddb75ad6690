"""Deciding when to stop: priors, rules, their design and their exact performance.

A trial is one pulse. After m trials with k detections, a pixel is at the node (k, m). All the nodes
form the trellis, in which a row has one k, a column has one m, and the depth is the largest m. A
rule gives, for each node, the probability of going on to another trial. The risk is the expected
error of the estimate, and the price is the fall in risk below which a trial is not taken.
"""
