"""RunPod's Hub looks for a file of this name. The worker itself is rp_handler.py."""

from rp_handler import main

if __name__ == "__main__":
    main()
