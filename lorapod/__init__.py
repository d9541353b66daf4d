"""Everything in lorapod that needs no torch. The trainer is a separate process, in `ai-toolkit/`."""

__version__ = "0.1.0"
