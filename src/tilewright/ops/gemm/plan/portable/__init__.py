"""The portable family's plans: its tilings, how it decodes, and its cost model."""
