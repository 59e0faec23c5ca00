"""The backward pass in Gluon for sm_90, on the parts of the forward kernel and in its style."""
