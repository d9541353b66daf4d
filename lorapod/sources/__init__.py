"""Fetching a dataset or a LoRA into a local folder, from a link, S3, the Hub, an archive or the request itself."""
