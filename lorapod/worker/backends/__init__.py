"""The trainers that a worker can run: lorapod's own, or a checkout of ostris/ai-toolkit."""
