"""Planning for the Hopper family: its legal tilings, and their cost."""
