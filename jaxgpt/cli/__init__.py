"""The commands: arguments and printing. Each imports JAX only once its arguments are known to be good."""
