"""RunPod's Hub looks for a file of this name. The worker itself is rp_handler.py."""

from lorapod.worker.startup import start
from rp_handler import handler

if __name__ == "__main__":
    start(handler)
