"""Starting, watching and stopping one run of a job: a module for each place where it can run."""
