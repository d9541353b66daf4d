"""The layers and operations that replace stock ones inside a block."""
