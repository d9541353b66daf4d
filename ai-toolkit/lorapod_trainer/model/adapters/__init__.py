"""Loading and saving adapters."""
