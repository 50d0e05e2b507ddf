"""The executor that runs tasks on the workers of a Ray cluster. Only a driver on the head uses it."""
