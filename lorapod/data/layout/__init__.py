"""What a dataset's folders, file names and .toml mean: its subsets, pairs and masks."""
