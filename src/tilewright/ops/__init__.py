"""The public functions. A call flows one way: check, plan, launch."""
