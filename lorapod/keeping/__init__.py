"""What lets a job outlive its worker: its records in the store, and its files on their way there and back."""
