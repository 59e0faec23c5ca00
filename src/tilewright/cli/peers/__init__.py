"""Other libraries' kernels, which `tilewright bench` times where they are installed."""
