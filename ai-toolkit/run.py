"""Train the LoRAs that job files describe: `python ai-toolkit/run.py job.yaml`.

The flags and the job format are those of ostris/ai-toolkit (https://github.com/ostris/ai-toolkit).
The trainer is lorapod's own.
"""

import sys

from lorapod_trainer.cli import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
