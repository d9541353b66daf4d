"""Finding model weights, and downloading those that are missing."""
