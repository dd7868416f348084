"""Training as pure functions: collectors, normalization, the agent, the loop and evaluation."""
