"""Loading the frozen transformers, and putting adapters on them."""
