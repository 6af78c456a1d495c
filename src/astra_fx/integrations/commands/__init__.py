"""The ``astra-fx`` commands. The module named after a command has a ``run_command`` for its parsed arguments."""
