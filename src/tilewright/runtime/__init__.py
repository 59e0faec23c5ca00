"""Devices, streams, scratch memory, the tuning file, and Triton itself."""
