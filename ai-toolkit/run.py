"""Train the LoRAs that job files describe: `python ai-toolkit/run.py job.yaml`.

The flags and the job format are those of ostris/ai-toolkit (https://github.com/ostris/ai-toolkit).
The trainer is lorapod's own.
"""

import sys

from lorapod_trainer.cli import main
from lorapod_trainer.runtime.startup import hide_unused_libraries

if __name__ == "__main__":
    hide_unused_libraries()
    sys.exit(main(sys.argv[1:]))
