"""Scoring previews with an image encoder. It needs only image files, and knows no diffusion model."""
