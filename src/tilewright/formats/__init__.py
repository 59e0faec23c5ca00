"""Number formats, and tensors stored in them."""

from tilewright.formats import views as views  # It registers what `Quantized` can do.
