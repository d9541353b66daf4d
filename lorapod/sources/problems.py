"""What is wrong with a source."""


class SourceError(Exception):
    """Its text finishes the sentence "dataset_path <source> ...", with the cause and the fix."""
