"""A job's HTML report and model card, and pushing a LoRA to the Hub."""
