"""Where a request runs and its results are stored: in this process, or on a cluster's head."""
