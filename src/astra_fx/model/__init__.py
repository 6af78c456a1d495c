"""The state that astra_fx stores on a user's model, and access to that model's weights."""
