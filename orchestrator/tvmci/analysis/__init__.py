"""Pure functions from results to conclusions: statistics, verdicts, failure groups, searches and alerts."""
