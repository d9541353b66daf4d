"""From a request to an offer: a module for each place where a job can run."""
