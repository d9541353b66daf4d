"""Running a child process so that it can always be stopped."""
