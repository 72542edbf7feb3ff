"""Expert parallelism: sending tokens to the devices that hold their experts."""
