"""The kernels that read sparse inputs, and whose time follows the stored entries."""
