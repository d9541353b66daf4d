"""Reading a dataset's captions, wording automatic ones, and preparing them for the text encoder."""
