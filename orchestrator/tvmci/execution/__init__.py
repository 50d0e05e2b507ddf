"""Runs a plan: the driver, a job's stages, paired sampling, the retry policy, and the executors."""
