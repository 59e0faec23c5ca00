"""Attention in Gluon for sm_90.

The code here is that of one thread. Of each product it has two rows, eight apart, and in each row
two of every eight columns. So a matrix is a pair of tuples of numbers, which may be of any length.
The four threads that share two rows are a quad. A group is a warpgroup.
"""
