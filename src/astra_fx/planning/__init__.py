"""Resolution of a plan from module types, a captured graph and the user's selectors."""
