"""The kernels around the experts' two GEMMs."""
