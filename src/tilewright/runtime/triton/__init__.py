"""All that touches Triton's private parts, or differs between its releases."""
