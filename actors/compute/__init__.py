"""The device, dtype and kernels that the trainer and the embedded engine share."""
