"""Plans the Hopper kernel: what is compiled in, and how a call's work is dealt."""
