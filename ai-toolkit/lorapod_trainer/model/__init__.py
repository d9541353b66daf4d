"""Loading the frozen transformers, putting adapters on them, and running the VAE."""
