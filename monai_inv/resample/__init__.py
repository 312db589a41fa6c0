"""The planner, and the executors that run its plans."""
