"""One module for each verb: its signature, its checks, its work and its result."""
