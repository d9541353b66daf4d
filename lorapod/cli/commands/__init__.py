"""What each command does. `cli/app.py` declares the flags."""
