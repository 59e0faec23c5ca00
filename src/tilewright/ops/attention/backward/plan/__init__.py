"""What the backward pass launches."""
