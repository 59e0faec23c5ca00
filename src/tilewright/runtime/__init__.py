"""From a plan to a launch: compiling, arguments, and the memory that shared tiles meet in."""
