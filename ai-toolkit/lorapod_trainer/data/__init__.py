"""From dataset items to encoded micro-batches."""
