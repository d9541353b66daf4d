"""The demo: a toy model that generates coloured shapes, and a new concept to teach it."""

from pathlib import Path

MODEL = Path(__file__).with_name("model")  # made by tools/pretrain_demo.py
