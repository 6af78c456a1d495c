"""Solvers for one weight matrix, with the common signature ``solve(problem) -> Tensor``."""
