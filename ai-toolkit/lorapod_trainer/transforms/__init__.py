"""Ways to trade time against memory. Each is applied to a model from outside, and knows no family."""
