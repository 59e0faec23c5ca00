"""Device code. The modules at this level are parts that both kernel families call."""
