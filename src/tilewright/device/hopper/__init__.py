"""Gluon for sm_90 that is not particular to one operation."""
