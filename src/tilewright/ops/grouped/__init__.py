"""Products of rows that are sorted into groups, each with a weight of its own."""
