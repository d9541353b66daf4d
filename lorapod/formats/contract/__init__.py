"""What each action takes and returns. The worker checks its replies against it, and `lorapod schema` prints it."""
